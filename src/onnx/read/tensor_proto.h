// Reads the tensors of an ONNX file, wherever their data lies.
#ifndef TERCEL_ONNX_READ_TENSOR_PROTO_H
#define TERCEL_ONNX_READ_TENSOR_PROTO_H

#include "base/table.h"
#include "onnx/read/model.h"

typedef struct TensorSource {
  Arena *arena, *scratch;
  OnnxFile file;
  Table files;     // the external files found so far
  Table numbers;   // by the address of the data
  Table locations; // of external data, sought or not
  PathList paths;  // one for each location
} TensorSource;

OnnxTensor read_tensor(TensorSource *source, Bytes message);        // which may be missing or narrowed
OnnxTensor read_sparse_tensor(TensorSource *source, Bytes message); // made dense
void keep_tensor(const OnnxTensor *tensor); // for one that is no weight, and must be whole and in memory

const char *tensor_proto_name(Arena *arena, Bytes message);
// With its data as raw data if `location` is NULL. Not for strings.
Bytes encode_tensor(Arena *arena, const OnnxTensor *tensor, const char *location);

#endif
