// What the options of ONNX Runtime's CUDA, TensorRT and TensorRT RTX providers mean to Tercel.
#ifndef TERCEL_ORT_OPTION_NAMES_H
#define TERCEL_ORT_OPTION_NAMES_H

#include "task.h"

// Sets the session option that `key` stands for; an unknown key is taken for one of Tercel's own. Options that choose
// the device, the stream or shapes are left to the caller. Returns why the option has no effect, or NULL.
const char *option_apply(Task *task, tercel_options *options, const char *key, const char *value);
bool option_is_on(const char *value); // NULL is off

#endif
