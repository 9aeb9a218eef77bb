// Reads options from text.
#include "runtime/options.h"

#include <limits.h>
#include <string.h>

enum { MAX_THREADS = 1024, MAX_SECONDS = 86400, LEGACY_DEFAULT_STREAM = 1 };

static const char *const PRECISIONS[] = {"fp32", "tf32", "fp16", "bf16", "fp16acc", NULL};
static const char *const SPECIALIZATIONS[] = {"lazy", "eager", "off", NULL};
static const char *const WAITS[] = {"auto", "spin", "sleep", NULL};
static const char *const PLACES[] = {"host", "device", NULL};
static const char *const SWITCHES[] = {"on", "off", NULL};
static const char BLANKS[] = " \t\r\n";

const char *precision_name(Precision precision) { return PRECISIONS[precision]; }

typedef struct OptionAssignment {
  tercel_options *options;
  const char *key, *value;
} OptionAssignment;

static int parse_choice(const OptionAssignment *set, const char *const *choices) {
  for (int i = 0; choices[i]; i++)
    if (same_word(set->value, choices[i])) return i;
  Text list = {.arena = set->options->arena};
  for (int i = 0; choices[i]; i++) text_printf(&list, "%s%s", !i ? "" : choices[i + 1] ? ", " : " or ", choices[i]);
  fail(ERROR_ARGUMENT, "option %s must be %s, not '%s'", set->key, text_string(&list), set->value);
}

// Reads a switch: on or off, or 1, 0, true or false as other programs spell them.
static bool is_off(const OptionAssignment *set) {
  static const char *const SPELLINGS[] = {"1", "0", "true", "false"};
  for (int i = 0; i < COUNT_OF(SPELLINGS); i++)
    if (same_word(set->value, SPELLINGS[i])) return i % 2;
  return parse_choice(set, SWITCHES);
}

static const char *after_blanks(const char *text) { return text + strspn(text, BLANKS); }

static const char *trimmed(Arena *arena, const char *text) {
  text = after_blanks(text);
  size_t length = strlen(text);
  while (length && strchr(BLANKS, text[length - 1])) length--;
  return text[length] ? memcpy(NEW(arena, char, length + 1), text, length) : text;
}

// Moves the cursor past the digits. False if there are none, or if they exceed the limit.
static bool parse_digits(const char **cursor, uint64_t limit, uint64_t *number) {
  const char *start = *cursor;
  for (*number = 0; **cursor >= '0' && **cursor <= '9'; ++*cursor) {
    uint64_t digit = (uint64_t)(**cursor - '0');
    if (*number > (limit - digit) / 10) return false;
    *number = *number * 10 + digit;
  }
  return *cursor > start;
}

static uint64_t parse_number(const OptionAssignment *set, uint64_t limit) {
  const char *cursor = set->value;
  uint64_t number;
  if (!parse_digits(&cursor, limit, &number) || *cursor)
    fail(ERROR_ARGUMENT, "option %s must be a whole number from 0 to %llu, not '%s'", set->key,
         (unsigned long long)limit, set->value);
  return number;
}

static int parse_milliseconds(const OptionAssignment *set) {
  const char *cursor = set->value;
  uint64_t seconds;
  bool has_digits = parse_digits(&cursor, MAX_SECONDS, &seconds);
  int milliseconds = has_digits ? (int)seconds * 1000 : 0;
  if (*cursor == '.')
    for (int unit = 100; *++cursor >= '0' && *cursor <= '9'; unit /= 10) milliseconds += (*cursor - '0') * unit;
  if (!has_digits || *cursor)
    fail(ERROR_ARGUMENT, "option %s must be seconds from 0 to %d, such as 2 or 0.5, not '%s'", set->key, MAX_SECONDS,
         set->value);
  return milliseconds;
}

static bool parse_sizes(const char *cursor, FixedShape *shape) {
  while (*(cursor = after_blanks(cursor))) {
    uint64_t size;
    if (shape->rank == MAX_RANK || (shape->rank && !strchr("xX,", *cursor++))) return false;
    cursor = after_blanks(cursor);
    if (!parse_digits(&cursor, INT64_MAX, &size)) return false;
    shape->sizes[shape->rank++] = (int64_t)size;
  }
  return true;
}

// A comma ends an entry, unless only a number follows it.
static size_t entry_length(const char *text) {
  size_t length = strcspn(text, ",");
  while (text[length]) {
    size_t digits = strspn(text + length + 1, "0123456789 ");
    if (!digits || !strchr(",", text[length + 1 + digits])) break;
    length += 1 + digits;
  }
  return length;
}

static void set_shapes(tercel_options *options, const char *text) {
  tercel_options parsed = {0};
  while (*text) {
    size_t length = entry_length(text);
    char *entry = memcpy(NEW(options->arena, char, length + 1), text, length);
    char *colon = strrchr(entry, ':'); // names may hold colons too
    FixedShape shape = {.input = entry};
    if (!colon || colon == entry || !parse_sizes(colon + 1, &shape))
      fail(ERROR_ARGUMENT, "option shapes must look like ids:1x128,mask:1x128, but has '%s'", entry);
    *colon = 0;
    LIST_PUSH(options->arena, &parsed.shapes, shape);
    text = after_blanks(text + length + (text[length] == ','));
  }
  options->shapes = parsed.shapes;
}

static void set_target(Settings *settings, const char *name) {
  if (strlen(name) >= sizeof settings->target)
    fail(ERROR_ARGUMENT, "option target must name a card, such as sm_86, not '%s'", name);
  memcpy(settings->target, name, strlen(name) + 1);
}

static void set_limits(Settings *settings, const char *text) {
  if (strlen(text) >= sizeof settings->limits) fail(ERROR_ARGUMENT, "option limits is too long: '%s'", text);
  memcpy(settings->limits, text, strlen(text) + 1);
}

static void set_vulkan_handles(Settings *settings, const char *text) {
  uint64_t numbers[5];
  const char *cursor = text;
  for (int i = 0, last = COUNT_OF(numbers) - 1; i <= last; i++)
    if (!parse_digits(&cursor, UINTPTR_MAX, &numbers[i]) || *cursor++ != (i < last ? ',' : 0) ||
        (i < last && !numbers[i]))
      fail(ERROR_ARGUMENT, "option vulkan must be the numbers instance,physical device,device,queue,family, not '%s'",
           text);
  void **handles[] = {&settings->vulkan.instance, &settings->vulkan.adapter, &settings->vulkan.device,
                      &settings->vulkan.queue};
  for (int i = 0; i < COUNT_OF(handles); i++) *handles[i] = (void *)(uintptr_t)numbers[i];
  settings->vulkan.provider = "vulkan";
  settings->vulkan.queue_family = numbers[COUNT_OF(handles)];
}

static void set_webgpu_device(Settings *settings, const OptionAssignment *set) {
  void *device = (void *)(uintptr_t)parse_number(set, UINTPTR_MAX); // NOLINT(performance-no-int-to-ptr)
  settings->webgpu = (ExternalDevice){.provider = device ? "webgpu" : NULL, .device = device};
}

static void set_stream(const OptionAssignment *set) {
  uintptr_t handle = (uintptr_t)parse_number(set, UINTPTR_MAX);
  // To a device NULL means a stream of its own, so the default stream goes by CUDA's other name for it.
  set->options->stream = (void *)(handle ? handle : LEGACY_DEFAULT_STREAM);
}

static uint64_t parse_bytes(const OptionAssignment *set) {
  static const char UNITS[] = "KMGkmg";
  const char *cursor = set->value;
  uint64_t number;
  bool has_digits = parse_digits(&cursor, INT64_MAX, &number);
  cursor = after_blanks(cursor);
  bool is_one_unit = *cursor && (!cursor[1] || same_word(cursor + 1, "b") || same_word(cursor + 1, "ib"));
  const char *unit = is_one_unit ? strchr(UNITS, *cursor) : NULL;
  int shift = unit ? 10 * (int)((unit - UNITS) % 3 + 1) : 0;
  if (!has_digits || (*cursor && !unit && !same_word(cursor, "b")) || !number || number > (uint64_t)INT64_MAX >> shift)
    fail(ERROR_ARGUMENT, "option %s must be a number of bytes, such as 1000000, 512M or 8G, not '%s'", set->key,
         set->value);
  return number << shift;
}

static void set_weight_budget(WeightLimits *limits, const OptionAssignment *set) {
  const char *cursor = set->value;
  uint64_t percent = 100;
  bool is_none = *cursor == '0' && cursor[1] && strchr("BKMGbkmg", cursor[1]) && !cursor[2];
  bool is_share = is_none || strchr(set->value, '%');
  if (is_none)
    percent = 0;
  else if (is_share && (!parse_digits(&cursor, 100, &percent) || strcmp(after_blanks(cursor), "%") != 0))
    fail(ERROR_ARGUMENT, "option weight_budget must be a number of bytes, or from 0%% to 100%%, not '%s'", set->value);
  limits->weight_budget = is_share ? 0 : parse_bytes(set);
  limits->forbids_streaming = is_share && percent == 100;
  limits->streamed_percent = 100 - (int)percent;
}

static bool assign_for_contexts(const OptionAssignment *set) {
  tercel_options *options = set->options;
  if (!strcmp(set->key, "replay"))
    options->run.replay = 1 + is_off(set);
  else if (!strcmp(set->key, "wait"))
    options->run.wait = 1 + parse_choice(set, WAITS);
  else if (!strcmp(set->key, "memory_limit"))
    options->run.memory_limit = strcmp(set->value, "0") ? parse_bytes(set) : 0;
  else if (!strcmp(set->key, "outputs"))
    options->outputs_on_device = parse_choice(set, PLACES);
  else if (!strcmp(set->key, "stream"))
    set_stream(set);
  else
    return false;
  return true;
}

static bool assign_for_generators(const OptionAssignment *set) {
  enum { MAX_BATCH = 1024 };
  GeneratorSettings *generator = &set->options->generator;
  if (!strcmp(set->key, "context_length"))
    generator->context_length = (int)parse_number(set, INT_MAX / 2);
  else if (!strcmp(set->key, "max_context_length"))
    generator->max_context_length = (int)parse_number(set, INT_MAX / 2);
  else if (!strcmp(set->key, "max_batch"))
    generator->max_batch = (int)parse_number(set, MAX_BATCH);
  else if (!strcmp(set->key, "prefill_chunk"))
    generator->prefill_chunk = (int)parse_number(set, INT_MAX);
  else
    return false;
  return true;
}

static int parse_rank(const OptionAssignment *set) {
  bool is_negative = *set->value == '-';
  const char *cursor = set->value + is_negative;
  uint64_t number;
  if (!parse_digits(&cursor, INT_MAX, &number) || *cursor)
    fail(ERROR_ARGUMENT, "option %s must be a whole number, such as 2 or -1, not '%s'", set->key, set->value);
  return is_negative ? -(int)number : (int)number;
}

// False unless it is one of the options for the kernel generators.
static bool assign_for_kernels(const OptionAssignment *set) {
  KernelOptions *kernels = &set->options->settings.kernels;
  if (!strcmp(set->key, "tile_rank"))
    kernels->tile_rank = parse_rank(set);
  else if (!strcmp(set->key, "gemv"))
    kernels->avoids_gemv = is_off(set);
  else if (!strcmp(set->key, "int8_activations"))
    kernels->keeps_activations = is_off(set);
  else if (!strcmp(set->key, "size_block"))
    kernels->size_block = same_word(set->value, "auto") ? SIZE_BLOCK_AUTO
                          : is_off(set)                 ? SIZE_BLOCK_OFF
                                                        : SIZE_BLOCK_ON;
  else
    return false;
  return true;
}

// False unless it is one of the options for loading and writing engines.
static bool assign_loading(const OptionAssignment *set) {
  tercel_options *options = set->options;
  const char *key = set->key;
  if (!strcmp(key, "cache"))
    options->cache = arena_printf(options->arena, "%s", set->value);
  else if (!strcmp(key, "cache_limit"))
    options->cache_limit = parse_bytes(set);
  else if (!strcmp(key, "memory_budget"))
    options->settings.budgets.memory_budget = parse_bytes(set);
  else if (!strcmp(key, "weight_budget"))
    set_weight_budget(&options->settings.budgets, set);
  else if (!strcmp(key, "weights"))
    options->weights_path = arena_printf(options->arena, "%s", set->value);
  else if (!strcmp(key, "data_folder"))
    options->data_folder = *set->value ? arena_printf(options->arena, "%s", set->value) : NULL;
  else if (!strcmp(key, "weightless"))
    options->is_weightless = !is_off(set);
  else if (!strcmp(key, "device_parts"))
    options->device_parts = same_word(set->value, "auto") ? DEVICE_PARTS_AUTO
                            : is_off(set)                 ? DEVICE_PARTS_OFF
                                                          : DEVICE_PARTS_ON;
  else if (!strcmp(key, "partial_weights"))
    options->has_partial_weights = !is_off(set);
  else
    return false;
  return true;
}

void options_set(tercel_options *options, const char *key, const char *value) {
  OptionAssignment *set = &(OptionAssignment){options, key, value};
  Settings *settings = &set->options->settings;
  bool is_path = !strcmp(key, "cache") || !strcmp(key, "weights") || !strcmp(key, "data_folder");
  if (!is_path) set->value = trimmed(set->options->arena, set->value);
  if (assign_loading(set)) return;
  if (!strcmp(key, "provider"))
    settings->provider = provider_named(set->value);
  else if (!strcmp(key, "device"))
    settings->device = (int)parse_number(set, INT_MAX);
  else if (!strcmp(key, "precision"))
    settings->precision = (Precision)parse_choice(set, PRECISIONS);
  else if (!strcmp(key, "target"))
    set_target(settings, set->value);
  else if (!strcmp(key, "limits"))
    set_limits(settings, set->value);
  else if (!strcmp(key, "vulkan"))
    set_vulkan_handles(settings, set->value);
  else if (!strcmp(key, "webgpu"))
    set_webgpu_device(settings, set);
  else if (!strcmp(key, "seed"))
    settings->seed = (int64_t)parse_number(set, UINT32_MAX), settings->has_seed = true;
  else if (!strcmp(key, "threads"))
    settings->threads = (int)parse_number(set, MAX_THREADS);
  else if (!strcmp(key, "shapes"))
    set_shapes(set->options, set->value);
  else if (!strcmp(key, "specialize"))
    settings->specialize = (Specialize)parse_choice(set, SPECIALIZATIONS);
  else if (!strcmp(key, "fuse"))
    settings->unfused = is_off(set);
  else if (!strcmp(key, "nodes"))
    settings->nodes = (int)parse_number(set, INT_MAX);
  else if (!strcmp(key, "tune"))
    settings->tune_ms = parse_milliseconds(set);
  else if (!strcmp(key, "keep_warm"))
    set->options->keep_warm_ms = (int)parse_number(set, INT_MAX);
  else if (!assign_for_contexts(set) && !assign_for_generators(set) && !assign_for_kernels(set))
    fail(ERROR_ARGUMENT,
         "unknown option '%s': the options are provider, device, precision, target, threads, shapes, specialize, fuse, "
         "seed, limits, vulkan, webgpu, nodes, tune, tile_rank, gemv, size_block, keep_warm, weights, cache, "
         "cache_limit, int8_activations, "
         "memory_budget, weight_budget, weightless, "
         "partial_weights, data_folder, device_parts, context_length, max_context_length, max_batch, prefill_chunk, "
         "replay, wait, memory_limit, outputs and stream",
         key);
  set->options->has_precision |= !strcmp(key, "precision");
  set->options->has_specialize |= !strcmp(key, "specialize");
  set->options->has_fuse |= !strcmp(key, "fuse");
}

void settings_write(EngineWriter *writer, const Settings *settings, FixedShapes shapes) {
  writer_add_text(writer, SECTION_OPTION, "precision", PRECISIONS[settings->precision]);
  writer_add_text(writer, SECTION_OPTION, "specialize", SPECIALIZATIONS[settings->specialize]);
  writer_add_text(writer, SECTION_OPTION, "fuse", SWITCHES[settings->unfused]);
  Text text = {.arena = writer->arena};
  for (int i = 0; i < shapes.count; i++) {
    text_printf(&text, "%s%s:", i ? "," : "", shapes.items[i].input);
    for (int axis = 0; axis < shapes.items[i].rank; axis++)
      text_printf(&text, "%s%lld", axis ? "x" : "", (long long)shapes.items[i].sizes[axis]);
  }
  writer_add_text(writer, SECTION_OPTION, "shapes", text_string(&text));
}

static void take_from_engine(tercel_options *options, const Engine *engine, const char *key) {
  const char *value = engine_text(options->arena, engine, SECTION_OPTION, key);
  if (value) options_set(options, key, value);
}

Settings settings_read(Arena *arena, const Engine *engine, const tercel_options *options, FixedShapes *hints) {
  tercel_options merged = {.arena = arena, .settings = options->settings};
  if (!options->has_precision) take_from_engine(&merged, engine, "precision");
  if (!options->has_specialize) take_from_engine(&merged, engine, "specialize");
  if (!options->has_fuse) take_from_engine(&merged, engine, "fuse");
  if (!options->shapes.count) take_from_engine(&merged, engine, "shapes");
  *hints = merged.shapes;
  return merged.settings;
}

UserOperator user_operator_copy(Arena *arena, UserOperator original) {
  original.domain = arena_printf(arena, "%s", original.domain);
  original.name = arena_printf(arena, "%s", original.name);
  return original;
}
