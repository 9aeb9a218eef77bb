// The provider of one session of ONNX Runtime, and the parts that it is made of.
#ifndef TERCEL_ORT_PROVIDER_H
#define TERCEL_ORT_PROVIDER_H

#include "devices.h"
#include "graph.h"

typedef struct ExecutionProvider {
  OrtEp base;
  const OrtApi *api;
  const OrtLogger *logger;
  EpDevices *devices;
  EpDevice *device;
  OrtKernelRegistry *kernels; // NULL if the device has no memory of its own
  OrtKeyValuePairs *config;   // the session's, with the provider's options
  tercel_options *context_options;
  bool handles_subgraphs; // ONNX Runtime is free of the two faults that claim.c works around
  atomic_bool is_sharing;
  OrtKeyValuePairs *model_inputs; // their names, as keys
  bool has_open_inputs;
} ExecutionProvider;

// ---- provider.c ----

ExecutionProvider *provider_create(Task *task, EpDevices *devices, EpDevice *device, const OrtSessionOptions *options,
                                   const OrtLogger *logger);
void provider_release(ExecutionProvider *provider);
bool provider_is_model_input(Task *task, const ExecutionProvider *provider, const OrtValueInfo *value);

// ---- options.c ----

const char *config_text(const ExecutionProvider *provider, const char *key); // "" if it is not set
bool options_exclude(const ExecutionProvider *provider, const char *op);
void *options_stream(const ExecutionProvider *provider); // the user's, or NULL
void options_check(Task *task, const ExecutionProvider *provider);
void options_add_hints(Task *task, const ExecutionProvider *provider, const OrtNode *fused,
                       tercel_options *options); // for engines
// For the caller to release.
tercel_options *options_for_session(Task *task, const ExecutionProvider *provider, const OrtNode *fused);
tercel_options *options_for_contexts(Task *task, const ExecutionProvider *provider);

// ---- claim.c ----

void claim_nodes(Task *task, const ExecutionProvider *provider, const OrtGraph *graph, OrtEpGraphSupportInfo *claims);

// ---- compute.c ----

// Takes over the session, whose inputs and outputs are the fused node's.
OrtNodeComputeInfo *compute_create(Task *task, const ExecutionProvider *provider, tercel_session *session,
                                   const OrtNode *fused);
void compute_release(OrtNodeComputeInfo *base);

// ---- memcpy_kernels.c ----

void memcpy_kernels_register(Task *task, ExecutionProvider *provider);

// ---- ep_context.c ----

bool ep_context_is_ours(Task *task, const OrtNode *node);
tercel_session *ep_context_open(Task *task, const ExecutionProvider *provider, const OrtGraph *graph,
                                const OrtNode *node, const tercel_options *options);
// Compiles the model to an engine, makes the node that stands for it, and opens it.
tercel_session *ep_context_write(Task *task, const ExecutionProvider *provider, const OrtGraph *graph,
                                 const OrtNode *fused, Bytes model, tercel_options *options, OrtNode **node);

#endif
