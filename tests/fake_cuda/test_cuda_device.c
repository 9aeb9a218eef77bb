// The CUDA provider's host code, through the public interface, on the stand-in driver.
#include <stdlib.h>

#include "device/cuda/provider.h"
#include "device/device.h"
#include "fake_cuda.h"
#include "tercel.h"
#include "unit.h"

enum { WIDTH = 256, TABLE_ROWS = 10 };

typedef struct Message {
  Arena *arena;
  LIST(uint8_t) bytes;
} Message;

static void put_varint(Message *message, uint64_t value) {
  for (; value >= 128; value >>= 7) LIST_PUSH(message->arena, &message->bytes, (uint8_t)(value | 128));
  LIST_PUSH(message->arena, &message->bytes, (uint8_t)value);
}

static Message with_number(Message message, uint64_t field, uint64_t value) {
  put_varint(&message, field << 3);
  put_varint(&message, value);
  return message;
}

static Message with_bytes(Message message, uint64_t field, const void *bytes, size_t size) {
  put_varint(&message, field << 3 | 2);
  put_varint(&message, size);
  for (size_t i = 0; i < size; i++) LIST_PUSH(message.arena, &message.bytes, ((const uint8_t *)bytes)[i]);
  return message;
}

static Message with_text(Message message, uint64_t field, const char *text) {
  return with_bytes(message, field, text, strlen(text));
}

static Message with_part(Message message, uint64_t field, Message part) {
  return with_bytes(message, field, part.bytes.items, (size_t)part.bytes.count);
}

static Message node(Message empty, const char *op, const char *a, const char *b, const char *result) {
  Message inputs = b ? with_text(with_text(empty, 1, a), 1, b) : with_text(empty, 1, a);
  return with_text(with_text(with_text(inputs, 2, result), 3, result), 4, op);
}

static Message weights(Message empty, const char *name, int rows) {
  float *values = NEW(empty.arena, float, rows *WIDTH);
  for (int i = 0; i < rows * WIDTH; i++) values[i] = (float)(i % 7 + rows);
  Message head = with_number(with_number(with_number(empty, 1, (uint64_t)rows), 1, WIDTH), 2, TERCEL_FLOAT32);
  return with_bytes(with_text(head, 8, name), 9, values, sizeof(float) * WIDTH * (size_t)rows);
}

static Message port(Message empty, const char *name, tercel_type type, bool is_matrix) {
  Message shape = with_part(empty, 1, with_text(empty, 2, "count"));
  if (is_matrix) shape = with_part(shape, 1, with_number(empty, 1, WIDTH));
  return with_part(with_text(empty, 1, name), 2,
                   with_part(empty, 1, with_part(with_number(empty, 1, (uint64_t)type), 2, shape)));
}

// y = softmax(table[ids] @ w @ w), for any number of ids.
static Message sample_model(Arena *arena) {
  Message empty = {.arena = arena}, graph = with_text(empty, 2, "sample");
  graph = with_part(graph, 1, node(empty, "Gather", "table", "ids", "lookup"));
  graph = with_part(graph, 1, node(empty, "MatMul", "lookup", "w", "once"));
  graph = with_part(graph, 1, node(empty, "MatMul", "once", "w", "twice"));
  graph = with_part(graph, 1, node(empty, "Softmax", "twice", NULL, "y"));
  graph = with_part(with_part(graph, 5, weights(empty, "table", TABLE_ROWS)), 5, weights(empty, "w", WIDTH));
  graph = with_part(graph, 11, port(empty, "ids", TERCEL_INT64, false));
  graph = with_part(graph, 12, port(empty, "y", TERCEL_FLOAT32, true));
  return with_part(with_part(with_number(empty, 1, 8), 8, with_number(empty, 2, 17)), 7, graph);
}

typedef struct Client {
  Message model;
  FakeCuda *fake;
  const char *provider, *target;
  tercel_options *options;
  tercel_session *session;
  tercel_context *context;
} Client;

static void succeed(tercel_error *error) {
  if (!error) return;
  Error copy = {.code = (ErrorCode)tercel_error_code(error)};
  snprintf(copy.message, sizeof copy.message, "%s", tercel_error_message(error));
  tercel_error_release(error);
  rethrow(&copy);
}

static Client new_client(Arena *arena) {
  return (Client){.model = sample_model(arena), .fake = fake_cuda_reset(), .provider = "cuda"};
}

static void open_session(void *context) {
  Client *client = context;
  if (!client->options) succeed(tercel_options_create(&client->options));
  const char *const settings[][2] = {
      {"provider", client->provider}, {"precision", "fp16"}, {"specialize", "off"}, {"target", client->target}};
  for (int i = 0; i < COUNT_OF(settings); i++)
    if (settings[i][1]) succeed(tercel_options_set(client->options, settings[i][0], settings[i][1]));
  succeed(tercel_session_open_memory(client->model.bytes.items, (size_t)client->model.bytes.count, client->options,
                                     &client->session));
  succeed(tercel_context_create(client->session, NULL, &client->context));
}

static void close_session(Client *client) {
  tercel_context_release(client->context);
  tercel_session_release(client->session);
  tercel_options_release(client->options);
  client->context = NULL;
  client->session = NULL;
  client->options = NULL;
  if (*client->fake->misuse) fail(ERROR_INTERNAL, "%s", client->fake->misuse);
  EXPECT(!client->fake->live_objects && !fake_cuda_context_depth());
}

static void set_ids(Client *client, int64_t count, bool on_device) {
  tercel_value *ids;
  succeed(tercel_value_create(on_device ? client->session : NULL, TERCEL_INT64, 1, &count, &ids));
  if (!on_device) memset(tercel_value_data(ids), 0, tercel_value_bytes(ids));
  tercel_error *error = tercel_context_set_input(client->context, "ids", ids);
  tercel_value_release(ids);
  succeed(error);
}

static void run(void *client) { succeed(tercel_context_run(((Client *)client)->context)); }

static void open_and_run(void *context) {
  open_session(context);
  set_ids(context, 128, false);
  run(context);
}

static void records_once_and_then_only_replays(Arena *arena) {
  Client client = new_client(arena);
  open_and_run(&client);
  EXPECT(fake_cuda_calls("cuGraphInstantiateWithFlags") == 1 && fake_cuda_calls("cuGraphLaunch") == 1);
  long before = client.fake->calls;
  for (int i = 0; i < 10; i++) run(&client);
  EXPECT(fake_cuda_calls("cuGraphLaunch") == 11 && !fake_cuda_calls("cuLaunchKernel"));
  EXPECT(client.fake->calls - before == 10L * 4); // upload, launch, download, wait
  close_session(&client);
}

static void rebinding_patches_only_the_changed_nodes(Arena *arena) {
  Client client = new_client(arena);
  open_session(&client);
  for (int i = 0; i < 2; i++) {
    set_ids(&client, 128, true);
    run(&client);
  }
  EXPECT(fake_cuda_calls("cuGraphAddKernelNode_v2") >= 3 && fake_cuda_calls("cuGraphInstantiateWithFlags") == 1);
  EXPECT(fake_cuda_calls("cuGraphExecKernelNodeSetParams_v2") == 1);
  close_session(&client);
}

static void many_sizes_reuse_recordings_and_modules(Arena *arena) {
  enum { SIZES = 100 };
  Client client = new_client(arena);
  open_session(&client);
  for (int count = 65; count < 65 + SIZES; count++) {
    set_ids(&client, count, false);
    run(&client);
  }
  EXPECT(fake_cuda_calls("cuGraphInstantiateWithFlags") < SIZES && fake_cuda_calls("cuModuleGetFunction") < SIZES / 4);
  close_session(&client);
}

static void kernels_start_early_only_where_they_wait_by_themselves(Arena *arena) {
  Client client = new_client(arena);
  open_and_run(&client);
  EXPECT(client.fake->programmatic_edges && !client.fake->plain_edges);
  close_session(&client);
  client = new_client(arena);
  client.target = "sm_86";
  open_and_run(&client);
  EXPECT(!client.fake->programmatic_edges && client.fake->plain_edges);
  close_session(&client);
}

static void a_bad_index_names_its_node_once(Arena *arena) {
  Client client = new_client(arena);
  open_and_run(&client);
  client.fake->status = 1;
  EXPECT(fails_with(run, &client, "lookup"));
  client.fake->status = 0;
  run(&client);
  close_session(&client);
}

static void a_rejected_kernel_shows_the_drivers_log(Arena *arena) {
  Client client = new_client(arena);
  client.fake->rejects_ptx = true;
  EXPECT(fails_with(open_and_run, &client, "line 1: the stand-in rejects this"));
  close_session(&client);
}

static void a_kernel_that_spills_is_assembled_again(Arena *arena) {
  long modules[2];
  for (int spills = 0; spills < 2; spills++) {
    Client client = new_client(arena);
    client.fake->architecture = 86;
    client.fake->spills = spills;
    open_and_run(&client);
    modules[spills] = fake_cuda_calls("cuModuleGetFunction");
    close_session(&client);
  }
  EXPECT(modules[0] && modules[1] == 2 * modules[0]);
}

static void an_integrated_card_is_polled_before_the_driver_may_sleep(Arena *arena) {
  for (int is_integrated = 0; is_integrated < 2; is_integrated++) {
    Client client = new_client(arena);
    client.fake->is_integrated = is_integrated;
    open_and_run(&client);
    long polls = fake_cuda_calls("cuStreamQuery");
    run(&client);
    EXPECT((fake_cuda_calls("cuStreamQuery") > polls) == is_integrated);
    close_session(&client);
  }
}

static void the_linker_can_be_turned_off(Arena *arena) {
  for (int is_on = 0; is_on < 2; is_on++) {
    EXPECT(!setenv("TERCEL_CUDA_LINKER", is_on ? "on" : "off", 1));
    Client client = new_client(arena);
    open_and_run(&client);
    EXPECT(fake_cuda_calls("cuModuleLoadDataEx") && (fake_cuda_calls("cuLinkComplete") > 0) == is_on);
    close_session(&client);
  }
}

static void use_everything(void *context) {
  Client *client = context;
  open_and_run(client);
  set_ids(client, 128, true);
  run(client);
  char *report;
  succeed(tercel_report_context(client->context, "profile", &report));
  bool has_time = strstr(report, "125");
  tercel_report_release(report);
  EXPECT(has_time);
}

// Linking has a fallback, and a wait during teardown has nobody to tell.
static bool may_pass_unnoticed(const char *function) {
  return strstr(function, "cuLink") || strstr(function, "cuModuleLoadDataEx") ||
         strstr(function, "cuStreamSynchronize");
}

static void every_failed_call_gives_an_error_and_leaks_nothing(Arena *arena) {
  Client client = new_client(arena);
  use_everything(&client);
  long calls = client.fake->calls;
  close_session(&client);
  for (long call = 1; call <= calls; call++) {
    fake_cuda_reset()->failing_call = call;
    Error error;
    bool succeeded = try_call(use_everything, &client, &error);
    const char *function = client.fake->failed_function;
    close_session(&client);
    EXPECT(function);
    if (succeeded ? !may_pass_unnoticed(function)
                  : error.code != ERROR_DEVICE || !strstr(error.message, "told to fail"))
      fail(ERROR_INTERNAL, "call %ld, %s: %s", call, function, succeeded ? "no error" : error.message);
  }
}

static void expect_refusal(Client *client, const char *words) {
  client->provider = "cuda";
  EXPECT(fails_with(open_session, client, words));
  close_session(client);
  client->provider = "auto";
  open_session(client);
  EXPECT(!strcmp(tercel_session_provider(client->session), "cpu"));
  close_session(client);
}

static void without_a_usable_card_auto_takes_the_cpu_and_cuda_says_why(Arena *arena) {
  Client client = new_client(arena);
  fake_cuda_reset()->device_count = 0;
  expect_refusal(&client, "sees no GPU");
  fake_cuda_reset()->version = 10020;
  expect_refusal(&client, "too old: it has CUDA 10.2");
  fake_cuda_reset()->architecture = 35;
  expect_refusal(&client, "sm_50 or newer");
}

static void expect_target(const char *forced, const char *name) {
  Device *device = cuda_open((DeviceRequest){.target = forced});
  Target target = device->target;
  device->ops->close(device);
  EXPECT(!strcmp(target.name, name) && target.sm_count == 100);
}

static void open_as(void *target) { cuda_open((DeviceRequest){.target = target}); }

static void targets_follow_the_card_and_the_driver(Arena *arena) {
  (void)arena;
  fake_cuda_reset();
  expect_target(NULL, "sm_90");
  expect_target("sm_75", "sm_75");
  EXPECT(fails_with(open_as, "sm_120", "lacks instructions") && fails_with(open_as, "sm_9", "sm_86, sm_87"));
  fake_cuda_reset()->version = 12000;
  expect_target(NULL, "sm_80");
  fake_cuda_reset()->architecture = 150;
  expect_target(NULL, "sm_86");
  EXPECT(fails_with(open_as, "sm_90", "lacks instructions") && fails_with(open_as, "sm_80", "163 KB"));
}

static void copies_of_any_size_arrive_whole(Arena *arena) {
  FakeCuda *fake = fake_cuda_reset();
  Device *device = cuda_open((DeviceRequest){0});
  const DeviceOps *ops = device->ops;
  Queue *queue = ops->queue_create(device, NULL);
  for (size_t bytes = 1; bytes < 30 << 20; bytes = bytes * 23 + 5) {
    uint8_t *source = NEW(arena, uint8_t, bytes), *result = NEW(arena, uint8_t, bytes);
    Memory first = {ops->allocate(device, bytes), 0}, second = {ops->allocate(device, bytes + 16), 16};
    for (size_t i = 0; i < bytes; i++) source[i] = (uint8_t)(i % 251 + 1);
    ops->upload(queue, first, source, bytes);
    memset(source, 0, bytes);
    ops->copy(queue, second, first, bytes);
    ops->download(queue, result, second, bytes);
    ops->upload(queue, first, source, bytes);
    EXPECT(!ops->wait(queue));
    for (size_t i = 0; i < bytes; i++) EXPECT(result[i] == i % 251 + 1);
    ops->release(device, first.block);
    ops->release(device, second.block);
  }
  EXPECT(fake_cuda_calls("cuEventSynchronize"));
  ops->queue_destroy(queue);
  ops->close(device);
  EXPECT(!*fake->misuse && !fake->live_objects);
}

UNIT_MAIN(TEST(copies_of_any_size_arrive_whole), TEST(targets_follow_the_card_and_the_driver),
          TEST(records_once_and_then_only_replays), TEST(rebinding_patches_only_the_changed_nodes),
          TEST(many_sizes_reuse_recordings_and_modules), TEST(kernels_start_early_only_where_they_wait_by_themselves),
          TEST(a_bad_index_names_its_node_once), TEST(a_rejected_kernel_shows_the_drivers_log),
          TEST(a_kernel_that_spills_is_assembled_again), TEST(an_integrated_card_is_polled_before_the_driver_may_sleep),
          TEST(the_linker_can_be_turned_off), TEST(every_failed_call_gives_an_error_and_leaks_nothing),
          TEST(without_a_usable_card_auto_takes_the_cpu_and_cuda_says_why))
