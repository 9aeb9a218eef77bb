// An in-order queue on a VkQueue: submissions tracked by a timeline semaphore, staged copies, and status words.
#include <string.h>

#include "device/vulkan/device.h"

enum {
  STAGE_BYTES = 4 << 20,
  STAGE_COMMAND_BUFFERS = 32,
  PIECE_ALIGNMENT = 256,
  STATUS_BYTES = 16,
  STATUSES_A_PAGE = 256,
  SPIN_NANOSECONDS = 2000000, // a sleeping thread wakes tens of microseconds late
  WAIT_NANOSECONDS = 100000000,
  DEVICE_STAGES = VULKAN_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VULKAN_PIPELINE_STAGE_TRANSFER_BIT,
  DEVICE_WRITES = VULKAN_ACCESS_SHADER_WRITE_BIT | VULKAN_ACCESS_TRANSFER_WRITE_BIT,
  DEVICE_ACCESSES = DEVICE_WRITES | VULKAN_ACCESS_SHADER_READ_BIT | VULKAN_ACCESS_TRANSFER_READ_BIT,
};

static void tear_down_queue(void *context) {
  VulkanQueue *queue = context;
  const VulkanDevice *device = queue->device;
  queue->copies = NULL;
  vulkan_drain(queue);
  VULKAN_DESTROY(device, vkDestroyCommandPool, queue->pool);
  VULKAN_DESTROY(device, vkDestroySemaphore, queue->timeline);
  VULKAN_DESTROY(device, vkDestroyPipeline, queue->copy_kernel.handle);
  for (int i = 0; i < COUNT_OF(queue->stages); i++) vulkan_buffer_destroy(device, &queue->stages[i].buffer);
  for (int i = 0; i < queue->status_pages.count; i++) vulkan_buffer_destroy(device, &queue->status_pages.items[i]);
}

static void set_up_queue(Arena *arena, void *object, void *context) {
  VulkanQueue *queue = object;
  VulkanDevice *device = context;
  *queue = (VulkanQueue){.device = device, .arena = arena, .handle = device->queue};
  arena_defer(arena, tear_down_queue, queue);
  VULKAN_CALL(device, vkCreateCommandPool,
              &VULKAN_NEW(CommandPoolCreateInfo, .flags = VULKAN_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                          .queueFamilyIndex = device->family),
              NULL, &queue->pool);
  VulkanSemaphoreTypeCreateInfo type =
      VULKAN_NEW(SemaphoreTypeCreateInfo, .semaphoreType = VULKAN_SEMAPHORE_TYPE_TIMELINE);
  VULKAN_CALL(device, vkCreateSemaphore, &VULKAN_NEW(SemaphoreCreateInfo, .pNext = &type), NULL, &queue->timeline);
}

Queue *vulkan_queue_create(Device *device, void *user_stream) {
  if (user_stream)
    fail(ERROR_ARGUMENT, "option stream is for CUDA; Vulkan takes its queue in the session's option vulkan");
  return object_create(sizeof(VulkanQueue), set_up_queue, device);
}

void vulkan_queue_destroy(Queue *queue) { arena_destroy(((VulkanQueue *)queue)->arena); }

void vulkan_queue_set_style(Queue *queue, QueueStyle style) { ((VulkanQueue *)queue)->wait = style.wait; }

Handle vulkan_commands_create(const VulkanQueue *queue) {
  Handle commands = NULL;
  VULKAN_CALL(queue->device, vkAllocateCommandBuffers,
              &VULKAN_NEW(CommandBufferAllocateInfo, .commandPool = queue->pool, .commandBufferCount = 1), &commands);
  return commands;
}

static void barrier(const VulkanDevice *device, Handle commands, uint32_t stages, uint32_t accesses) {
  VulkanMemoryBarrier memory =
      VULKAN_NEW(MemoryBarrier, .srcAccessMask = accesses & DEVICE_WRITES, .dstAccessMask = accesses);
  device->driver.vkCmdPipelineBarrier(commands, stages & DEVICE_STAGES, stages, 0, 1, &memory, 0, NULL, 0, NULL);
}

void vulkan_kernel_barrier(const VulkanDevice *device, Handle commands) {
  barrier(device, commands, VULKAN_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
          VULKAN_ACCESS_SHADER_READ_BIT | VULKAN_ACCESS_SHADER_WRITE_BIT);
}

void vulkan_commands_begin(const VulkanDevice *device, Handle commands, uint32_t usage) {
  vulkan_check(device->driver.vkBeginCommandBuffer(commands, &VULKAN_NEW(CommandBufferBeginInfo, .flags = usage)),
               "vkBeginCommandBuffer");
  barrier(device, commands, DEVICE_STAGES, DEVICE_ACCESSES);
}

void vulkan_commands_end(const VulkanDevice *device, Handle commands) {
  barrier(device, commands, DEVICE_STAGES | VULKAN_PIPELINE_STAGE_HOST_BIT,
          DEVICE_ACCESSES | VULKAN_ACCESS_HOST_READ_BIT);
  vulkan_check(device->driver.vkEndCommandBuffer(commands), "vkEndCommandBuffer");
}

// New sessions must not be given a lost device.
static void check_work(const VulkanDevice *device, VulkanResult result, const char *action) {
  if (result == VULKAN_ERROR_DEVICE_LOST) device->shared->sharing.is_lost = true;
  vulkan_check(result, action);
}

uint64_t vulkan_submit(VulkanQueue *queue, Handle commands) {
  return vulkan_submit_all(queue, &commands, commands != NULL);
}

uint64_t vulkan_submit_all(VulkanQueue *queue, const Handle *commands, int count) {
  VulkanDevice *device = queue->device;
  Handle all[1 + BLOCKS_PER_BATCH] = {queue->copies};
  if (!all[0] && !count) return queue->submitted;
  memcpy((void *)(all + 1), (const void *)commands, (size_t)count * sizeof(Handle));
  queue->copies = NULL;
  if (all[0]) vulkan_commands_end(device, all[0]);
  uint64_t time = queue->submitted + 1;
  uint32_t waits = queue->awaited != NULL, stages = DEVICE_STAGES;
  VulkanTimelineSemaphoreSubmitInfo signal = VULKAN_NEW(
      TimelineSemaphoreSubmitInfo, .waitSemaphoreValueCount = waits, .pWaitSemaphoreValues = &queue->awaited_time,
      .signalSemaphoreValueCount = 1, .pSignalSemaphoreValues = &time);
  VulkanSubmitInfo info =
      VULKAN_NEW(SubmitInfo, .pNext = &signal, .waitSemaphoreCount = waits, .pWaitSemaphores = &queue->awaited,
                 .pWaitDstStageMask = &stages, .commandBufferCount = (uint32_t)count + (all[0] != NULL),
                 .pCommandBuffers = all + !all[0], .signalSemaphoreCount = 1, .pSignalSemaphores = &queue->timeline);
  os_lock(device->queue_lock);
  VulkanResult result = device->driver.vkQueueSubmit(queue->handle, 1, &info, NULL);
  os_unlock(device->queue_lock);
  check_work(device, result, "vkQueueSubmit");
  queue->awaited = NULL;
  return queue->submitted = time;
}

// Each wait is short, so that a driver that only notices a loss between calls gets to report it.
void vulkan_wait_timeline(VulkanQueue *queue, uint64_t time) {
  if (time <= queue->finished) return;
  const VulkanDevice *device = queue->device;
  VulkanSemaphoreWaitInfo info =
      VULKAN_NEW(SemaphoreWaitInfo, .semaphoreCount = 1, .pSemaphores = &queue->timeline, .pValues = &time);
  bool sleeps = queue->wait == WAIT_SLEEP || device->base.target.is_software;
  int64_t spin_until = queue->wait == WAIT_SPIN ? INT64_MAX : sleeps ? 0 : os_now_ns() + SPIN_NANOSECONDS;
  VulkanResult result = VULKAN_TIMEOUT;
  while (result == VULKAN_TIMEOUT)
    result = device->driver.vkWaitSemaphores(device->handle, &info, os_now_ns() < spin_until ? 0 : WAIT_NANOSECONDS);
  check_work(device, result, "vkWaitSemaphores");
  queue->finished = time;
}

void vulkan_settle(VulkanQueue *queue) {
  Recording *recording = queue->unsettled;
  if (!recording) return;
  int downloads = queue->unsettled_downloads.count;
  queue->unsettled = NULL;
  queue->unsettled_downloads.count = 0;
  vulkan_wait_timeline(queue, vulkan_submit(queue, NULL));
  if (!vulkan_repeat_if_stalled(recording)) return;
  for (int i = 0; i < downloads; i++) {
    VulkanDownload download = queue->unsettled_downloads.items[i];
    vulkan_download((Queue *)queue, download.to, download.from, download.bytes);
  }
}

static void submit_copies(void *queue) { vulkan_submit(queue, NULL); }
static void await_all(void *queue) { vulkan_wait_timeline(queue, ((VulkanQueue *)queue)->submitted); }

void vulkan_drain(VulkanQueue *queue) {
  Error ignored;
  try_call(submit_copies, queue, &ignored);
  // The caller is about to free what the work uses, so only the loss of the device may cut the wait short.
  while (!try_call(await_all, queue, &ignored) && ignored.code == ERROR_MEMORY) os_yield();
}

static void empty_stage(VulkanStaging *stage, bool deliver) {
  for (int i = 0; deliver && i < stage->downloads.count; i++) {
    const VulkanDownload *download = &stage->downloads.items[i];
    memcpy(download->to, stage->buffer.mapped + download->offset, download->bytes);
  }
  stage->downloads.count = stage->commands_used = 0;
  stage->used = 0;
}

static void switch_stage(VulkanQueue *queue) {
  VulkanStaging *next = &queue->stages[!queue->stage];
  queue->stages[queue->stage].done_at = vulkan_submit(queue, NULL);
  vulkan_wait_timeline(queue, next->done_at);
  empty_stage(next, true);
  queue->stage = !queue->stage;
}

// Makes room for one more copy, which follows those before it. Only downloads may overlap one another.
static VulkanStaging *prepare_copy(VulkanQueue *queue, bool writes_device) {
  if (writes_device) vulkan_settle(queue);
  VulkanStaging *stage = &queue->stages[queue->stage];
  if (stage->used == STAGE_BYTES || (!queue->copies && stage->commands_used == STAGE_COMMAND_BUFFERS))
    switch_stage(queue);
  stage = &queue->stages[queue->stage];
  if (!queue->copies) {
    if (stage->commands_used == stage->commands.count)
      LIST_PUSH(queue->arena, &stage->commands, vulkan_commands_create(queue));
    Handle commands = stage->commands.items[stage->commands_used++];
    vulkan_commands_begin(queue->device, commands, VULKAN_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT);
    queue->copies = commands;
  } else if (queue->copies_wrote || writes_device) {
    barrier(queue->device, queue->copies, DEVICE_STAGES, DEVICE_ACCESSES);
  }
  queue->copies_wrote = writes_device;
  return stage;
}

// Lowers *bytes to the space that the staging buffer has.
static VulkanBufferOffset take_piece(const VulkanQueue *queue, VulkanStaging *stage, size_t *bytes) {
  if (!stage->buffer.mapped) vulkan_buffer_create(queue->device, STAGE_BYTES, true, &stage->buffer);
  VulkanBufferOffset piece = {stage->buffer.handle, stage->used, vulkan_address(stage->buffer.start) + stage->used};
  *bytes = MIN(*bytes, STAGE_BYTES - stage->used);
  stage->used += (size_t)round_up((int64_t)*bytes, PIECE_ALIGNMENT);
  return piece;
}

static void record_copy(VulkanQueue *queue, VulkanBufferOffset to, VulkanBufferOffset from, size_t bytes) {
  if (to.buffer && from.buffer)
    queue->device->driver.vkCmdCopyBuffer(queue->copies, from.buffer, to.buffer, 1,
                                          &(VulkanBufferCopy){from.offset, to.offset, bytes});
  else
    vulkan_copy_kernel_run(queue, to.address, from.address, bytes);
}

void vulkan_upload(Queue *handle, Memory to, const void *from, size_t bytes) {
  VulkanQueue *queue = (VulkanQueue *)handle;
  for (size_t done = 0, size; done < bytes; done += size, to.offset += size) {
    size = bytes - done;
    VulkanStaging *stage = prepare_copy(queue, true);
    VulkanBufferOffset piece = take_piece(queue, stage, &size);
    memcpy(stage->buffer.mapped + piece.offset, (const char *)from + done, size);
    record_copy(queue, vulkan_locate(queue->device, to), piece, size);
  }
}

void vulkan_download(Queue *handle, void *to, Memory from, size_t bytes) {
  VulkanQueue *queue = (VulkanQueue *)handle;
  for (size_t done = 0, size; done < bytes; done += size, from.offset += size) {
    size = bytes - done;
    VulkanStaging *stage = prepare_copy(queue, false);
    VulkanBufferOffset piece = take_piece(queue, stage, &size);
    record_copy(queue, piece, vulkan_locate(queue->device, from), size);
    VulkanDownload download = {(char *)to + done, (size_t)piece.offset, size, from};
    LIST_PUSH(queue->arena, &stage->downloads, download);
    if (queue->unsettled) LIST_PUSH(queue->arena, &queue->unsettled_downloads, download);
  }
}

void vulkan_copy(Queue *handle, Memory to, Memory from, size_t bytes) {
  VulkanQueue *queue = (VulkanQueue *)handle;
  if (!bytes || vulkan_address(to) == vulkan_address(from)) return;
  prepare_copy(queue, true);
  record_copy(queue, vulkan_locate(queue->device, to), vulkan_locate(queue->device, from), bytes);
}

void vulkan_clear(VulkanQueue *queue, Memory memory, size_t bytes) {
  VulkanBufferOffset place = vulkan_locate(queue->device, memory);
  prepare_copy(queue, true);
  queue->device->driver.vkCmdFillBuffer(queue->copies, place.buffer, place.offset, bytes, 0);
}

// Returns the step that reported an index out of range, from the earliest recording that has one.
static const Step *collect_statuses(VulkanQueue *queue) {
  const Step *faulty = NULL;
  while (queue->pending.count) {
    VulkanStatus *status = queue->pending.items[--queue->pending.count];
    const VulkanProgram *program = status->program;
    uint32_t number = *status->word;
    *status->word = 0;
    status->is_pending = false;
    if (program && number && number <= (uint32_t)program->set->launches.count)
      faulty = program->plan->steps.items[program->infos[number - 1].step];
  }
  return faulty;
}

static void finish_work(void *queue) {
  vulkan_settle(queue);
  vulkan_wait_timeline(queue, vulkan_submit(queue, NULL));
}

// Whatever happens, no download outlives the wait: its destination may then be freed.
const Step *vulkan_wait(Queue *handle) {
  VulkanQueue *queue = (VulkanQueue *)handle;
  Error error;
  bool succeeded = try_call(finish_work, queue, &error);
  if (!succeeded) vulkan_drain(queue);
  empty_stage(&queue->stages[!queue->stage], succeeded);
  empty_stage(&queue->stages[queue->stage], succeeded);
  if (!succeeded) rethrow(&error);
  return collect_statuses(queue);
}

static void add_status_page(VulkanQueue *queue) {
  VulkanStatus *statuses = NEW(queue->arena, VulkanStatus, STATUSES_A_PAGE);
  LIST_PUSH(queue->arena, &queue->status_pages, (VulkanBuffer){0});
  VulkanBuffer *page = &queue->status_pages.items[queue->status_pages.count - 1];
  vulkan_buffer_create(queue->device, (uint64_t)STATUSES_A_PAGE * STATUS_BYTES, true, page);
  for (size_t i = 0; i < STATUSES_A_PAGE; i++) {
    statuses[i].word = (uint32_t *)(page->mapped + i * STATUS_BYTES);
    statuses[i].memory = (Memory){page->start.block, i * STATUS_BYTES};
    LIST_PUSH(queue->arena, &queue->statuses, &statuses[i]);
  }
}

VulkanStatus *vulkan_status_acquire(VulkanQueue *queue, const VulkanProgram *program) {
  int place = 0;
  while (place < queue->statuses.count && queue->statuses.items[place]->program) place++;
  if (place == queue->statuses.count) add_status_page(queue);
  VulkanStatus *status = queue->statuses.items[place];
  status->program = program;
  status->word[0] = status->word[STATUS_STALLED] = 0;
  return status;
}

void vulkan_status_watch(VulkanQueue *queue, VulkanStatus *status) {
  if (!status->is_pending) LIST_PUSH(queue->arena, &queue->pending, status);
  status->is_pending = true;
}
