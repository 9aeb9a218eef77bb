// Applies the options of ONNX Runtime's providers, for the plugin and the stand-in library.
#ifndef TERCEL_ORT_OPTION_NAMES_H
#define TERCEL_ORT_OPTION_NAMES_H

#include "task.h"

typedef struct ProviderOptions {
  const char *const *keys, *const *values;
  size_t count;
  const char *prefix; // of the keys that count
} ProviderOptions;

// The value that they give to one of Tercel's options, under any of its names; "" if they give none.
const char *option_value(ProviderOptions given, const char *own_key);
// Sets all but those that choose the provider, the device, the stream or shapes, which are left to the caller.
void options_apply(Task *task, tercel_options *options, ProviderOptions given);
bool option_is_on(const char *value); // NULL is off

#endif
