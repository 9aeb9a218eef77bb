// Recognises the files that people mistake for a model or for its external data.
#ifndef TERCEL_ONNX_READ_FORMATS_H
#define TERCEL_ONNX_READ_FORMATS_H

#include "base/os/os.h"

// These say what the file is and what to do about it, as words that follow "it is"; or return NULL.

// What a checkout or a download left in the place of the real file. The signatures are too long to occur in weights.
const char *placeholder_description(Bytes file);
// That, or any other known format. Only for a file that failed to read as a model, as these signatures are short.
const char *format_description(Bytes file);

#endif
