// Turns a claimed part of ONNX Runtime's graph into an ONNX model.
#ifndef TERCEL_ORT_ENCODE_H
#define TERCEL_ORT_ENCODE_H

#include "provider.h"

// The model's inputs and outputs are those of `fused`, in order. The caller frees the bytes, after a failure too.
// Large weights are not copied: they are added to `options` as external data, and last as long as the graph.
Bytes encode_model(Task *task, const ExecutionProvider *provider, const OrtGraph *graph, const OrtNode *fused,
                   tercel_options *options);
// A NodeProto without its subgraphs. The caller frees the bytes.
Bytes encode_node(Task *task, const OrtNode *node);

#endif
