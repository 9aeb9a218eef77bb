// The options of sessions and contexts, checked as they are set.
#ifndef TERCEL_RUNTIME_OPTIONS_H
#define TERCEL_RUNTIME_OPTIONS_H

#include <tercel.h>

#include "compiler/variant.h"
#include "device/providers.h"
#include "engine/writer.h"

typedef enum DeviceParts { DEVICE_PARTS_AUTO, DEVICE_PARTS_ON, DEVICE_PARTS_OFF } DeviceParts;

typedef struct FixedShape {
  const char *input;
  int rank;
  int64_t sizes[MAX_RANK];
} FixedShape;

typedef struct UserOperator {
  const char *domain, *name;
  tercel_operator run;
  void *user;
} UserOperator;

// What a session keeps: it holds no pointer into the options.
typedef struct Settings {
  const Provider *provider; // NULL chooses one
  int device, threads;
  int nodes;   // 0 for all
  int tune_ms; // 0 for no tuning
  bool has_seed;
  int64_t seed;
  Precision precision;
  Specialize specialize;
  bool unfused;
  KernelOptions kernels;
  WeightLimits budgets;
  char target[16], limits[160];
  ExternalDevice vulkan, webgpu;
} Settings;

// What a context keeps. 0 means that an option was not given; otherwise a choice is its index plus 1.
typedef struct RunSettings {
  int replay, wait;
  uint64_t memory_limit;
} RunSettings;

enum { REPLAY_OFF = 2 };

// What a generator takes. 0 leaves the choice to it.
typedef struct GeneratorSettings {
  int context_length, max_context_length, max_batch, prefill_chunk;
} GeneratorSettings;

typedef struct SuppliedWeight {
  const char *name;
  tercel_value *value;
} SuppliedWeight;

typedef LIST(FixedShape) FixedShapes;

// Cleared options are the defaults.
struct tercel_options {
  Arena *arena;
  Settings settings;
  bool has_precision, has_specialize, has_fuse; // the caller set it, which overrides an engine's setting
  FixedShapes shapes;
  const char *cache, *weights_path, *data_folder; // or NULL
  uint64_t cache_limit;                           // 0 for the default
  LIST(SuppliedWeight) weights;
  LIST(NamedBytes) files;
  bool is_weightless, has_partial_weights;
  DeviceParts device_parts;
  LIST(UserOperator) operators;
  Progress progress;
  int keep_warm_ms;
  RunSettings run;
  GeneratorSettings generator;
  bool outputs_on_device;
  void *stream;
};

// Parses one option as the manual spells it. Fails on an unknown key or a bad value.
void options_set(tercel_options *options, const char *key, const char *value);
UserOperator user_operator_copy(Arena *arena, UserOperator original);
// An engine keeps the settings that shape its kernels. Shapes come back as hints, unless the options fix any.
void settings_write(EngineWriter *writer, const Settings *settings, FixedShapes shapes);
Settings settings_read(Arena *arena, const Engine *engine, const tercel_options *options, FixedShapes *hints);
const char *precision_name(Precision precision);

#endif
