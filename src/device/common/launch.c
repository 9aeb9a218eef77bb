// Evaluates a kernel launch's symbolic grid, parameters and TMA tensor maps for concrete sizes and buffers.
#include "device/common/launch.h"

#include <string.h>

static bool all_constant(const Dim *dims, int count) {
  for (int i = 0; i < count; i++)
    if (!dim_is_const(dims[i])) return false;
  return true;
}

static bool follows_sizes(const Launch *launch) {
  for (int i = 0; i < launch->maps.count; i++) {
    const LaunchMap *map = &launch->maps.items[i];
    if (!dim_is_const(map->offset_bytes) || !all_constant(map->sizes, KIR_MAX_MAP_RANK) ||
        !all_constant(map->stride_bytes, KIR_MAX_MAP_RANK) || !all_constant(map->lower_corner, 2) ||
        !all_constant(map->upper_corner, 2))
      return true;
  }
  return launch->alternative || !all_constant(launch->grid, 3) ||
         !all_constant(launch->params.items, launch->params.count);
}

BoundLaunch *launches_create(Arena *arena, const KernelSet *set) {
  BoundLaunch *all = NEW(arena, BoundLaunch, set->launches.count);
  for (int i = 0; i < set->launches.count; i++) {
    const Launch *listed = &set->launches.items[i];
    int maps = 0, buffers = 0, params = 0;
    for (const Launch *launch = listed; launch; launch = launch->alternative) {
      const KirKernel *kernel = set->kernels.items[launch->kernel];
      CHECK(launch->maps.count == kernel->maps.count && launch->buffers.count == kernel->buffers.count &&
            launch->params.count == kernel->params.count);
      maps = MAX(maps, launch->maps.count);
      buffers = MAX(buffers, launch->buffers.count);
      params = MAX(params, launch->params.count);
    }
    all[i] = (BoundLaunch){.set = set,
                           .listed = listed,
                           .launch = listed,
                           .kernel = set->kernels.items[listed->kernel],
                           .follows_sizes = follows_sizes(listed),
                           .maps = NEW(arena, BoundMap, maps),
                           .buffers = NEW(arena, Memory, buffers),
                           .params = NEW(arena, int64_t, params)};
  }
  return all;
}

Schedule launch_schedule_create(Arena *arena, const Plan *plan, const KernelSet *set, const Pauses *pauses) {
  Schedule schedule = {.sizes = NEW(arena, int64_t, dim_pool_size_count(plan->dims)), .pauses = pauses};
  for (int i = 0, pause = 0; i < set->launches.count; i++) {
    int step = set->launches.items[i].step, first_pause = pause;
    const LoopRegion *region = plan->steps.items[step]->region;
    while (pauses && pause < pauses->count && pauses->steps[pause] <= step) pause++;
    if (pause == first_pause)
      basic_blocks_add(arena, &schedule.blocks, region);
    else
      LIST_PUSH(arena, &schedule.blocks, (BasicBlock){i, i + 1, region, first_pause, pause});
  }
  return schedule;
}

void launch_schedule_bind(Schedule *schedule, const Plan *plan, Binding binding) {
  for (int i = 0; i < dim_pool_size_count(plan->dims); i++) schedule->sizes[i] = binding.sizes[i];
  schedule->progress = binding.progress;
}

static Memory memory_of(int buffer, Binding binding, const LaunchMemory *own) {
  switch (buffer) {
  case LAUNCH_STATUS: return own->status;
  case LAUNCH_SCRATCH: return own->scratch;
  case LAUNCH_COUNTERS: return own->counters;
  case LAUNCH_CLOCKS: return own->clocks;
  case LAUNCH_SIZES: return own->sizes;
  default: return binding.buffers[buffer];
  }
}

static BoundMap bind_map(const LaunchMap *map, const KirTensorMap *form, Binding binding, const LaunchMemory *own) {
  BoundMap bound = {.memory = memory_of(map->buffer, binding, own)};
  bound.memory.offset += (size_t)dim_evaluate(map->offset_bytes, binding.sizes);
  for (int axis = 0; axis < form->rank; axis++) {
    bound.sizes[axis] = dim_evaluate(map->sizes[axis], binding.sizes);
    if (axis) bound.stride_bytes[axis] = dim_evaluate(map->stride_bytes[axis], binding.sizes);
  }
  for (int axis = 0; axis < kir_im2col_axes(form); axis++) {
    bound.lower_corner[axis] = dim_evaluate(map->lower_corner[axis], binding.sizes);
    bound.upper_corner[axis] = dim_evaluate(map->upper_corner[axis], binding.sizes);
    bound.traversal_stride[axis] = map->traversal_stride[axis];
  }
  return bound;
}

static bool replace(void *old, const void *new, size_t bytes) {
  if (!memcmp(old, new, bytes)) return false;
  memcpy(old, new, bytes);
  return true;
}

static int64_t within(int64_t value, int64_t low, int64_t high, const char *what, const KirKernel *kernel) {
  if (value < low || value > high)
    fail(ERROR_UNSUPPORTED, "the tensors' sizes do not suit kernel %s: %s is %lld, outside %lld to %lld", kernel->name,
         what, (long long)value, (long long)low, (long long)high);
  return value;
}

bool launch_bind(BoundLaunch *bound, Binding binding, const LaunchMemory *own) {
  const Launch *launch = launch_for_sizes(bound->listed, binding.sizes);
  const KirKernel *kernel = bound->kernel = bound->set->kernels.items[launch->kernel];
  bool changed = launch != bound->launch;
  bound->launch = launch;
  for (int axis = 0; axis < 3; axis++) {
    int64_t groups = dim_evaluate(launch->grid[axis], binding.sizes);
    groups = within(groups, 1, axis ? UINT16_MAX : INT32_MAX, "a side of its grid", kernel);
    changed |= replace(&bound->grid[axis], &groups, sizeof groups);
  }
  for (int i = 0; i < launch->maps.count; i++) {
    BoundMap map = bind_map(&launch->maps.items[i], &kernel->maps.items[i], binding, own);
    changed |= replace(&bound->maps[i], &map, sizeof map);
  }
  for (int i = 0; i < launch->buffers.count; i++) {
    Memory memory = memory_of(launch->buffers.items[i], binding, own);
    changed |= replace(&bound->buffers[i], &memory, sizeof memory);
  }
  for (int i = 0; i < launch->params.count; i++) {
    int64_t value = dim_evaluate(launch->params.items[i], binding.sizes);
    if (kernel->params.items[i] == KIR_I32) value = within(value, INT32_MIN, UINT32_MAX, "a 32-bit argument", kernel);
    changed |= replace(&bound->params[i], &value, sizeof value);
  }
  return changed;
}

bool launch_sizes_bind(const KernelSet *set, const int64_t *sizes, int64_t *shared) {
  bool changed = false;
  for (int i = 0; i < set->sizes.count; i++) {
    int64_t value = dim_evaluate(set->sizes.items[i].dim, sizes);
    if (set->sizes.items[i].type == KIR_I32 && (value < INT32_MIN || value > UINT32_MAX))
      fail(ERROR_UNSUPPORTED, "the tensors' sizes do not suit the kernels: %lld does not fit 32 bits",
           (long long)value);
    changed |= replace(&shared[i], &value, sizeof value);
  }
  return changed;
}

KernelInfo launch_info(const KernelSet *set, int index, const char *code) {
  const Launch *launch = &set->launches.items[index];
  const KirKernel *kernel = set->kernels.items[launch->kernel];
  KernelInfo info = {launch->step, kernel->name, code, kernel->shared_bytes, .set = set, .launch = launch};
  for (int i = 0; i < kernel->code.count && !info.uses_tensor_cores; i++) {
    KirOp op = kernel->code.items[i].op;
    info.uses_tensor_cores = op == KIR_MMA || op == KIR_WGMMA || op == KIR_COOPMAT_MULTIPLY;
  }
  return info;
}
