// GetCapability: chooses the nodes that Tercel supports, and groups them into as few partitions ("parts") as their
// dependencies allow. ONNX Runtime fuses each part into one node.
#include "encode.h"
#include "provider.h"

typedef struct SurveyedNode {
  const OrtNode *node;
  Values uses[2], outputs; // it uses its inputs and its captures
  bool is_claimed;
  size_t stage; // the claimed nodes of one stage form a part; no path leaves a stage and comes back to it
  struct SurveyedNode *next_in_part;
} SurveyedNode;

typedef struct Origin {
  const char *name;
  SurveyedNode *producer;
} Origin;

typedef struct ClaimSurvey {
  Task *task;
  const ExecutionProvider *provider;
  Opsets opsets;
  SurveyedNode *members;
  Origin *origins; // sorted by name
  size_t count, origin_count;
} ClaimSurvey;

static bool has_plain_attributes(Task *task, const OrtNode *node) {
  Attributes attributes = node_attributes(task, node);
  for (size_t i = 0; i < attributes.count; i++) {
    OrtOpAttrType type = ORT_OP_ATTR_UNDEFINED; // the interface cannot show types or sparse tensors
    if (!ORT_CALL(task, OpAttr_GetType(attributes.items[i], &type))) task_clear_failure(task);
    if (type == ORT_OP_ATTR_UNDEFINED) return false;
  }
  return true;
}

// ONNX's own domain has two spellings.
static const char *plain_domain(const char *domain) { return strcmp(domain, "ai.onnx") ? domain : ""; }

static int64_t opset_of(Opsets opsets, const char *domain) {
  for (size_t i = 0; i < opsets.count; i++)
    if (!strcmp(plain_domain(opsets.domains[i]), plain_domain(domain))) return opsets.versions[i];
  return 0;
}

// Whether Tercel implements all that the node asks for. The log gets the reason if it does not.
static bool is_accounted_for(Task *task, const ExecutionProvider *provider, Opsets opsets, const OrtNode *node) {
  int64_t opset = opset_of(opsets, node_names(task, node).domain);
  Bytes proto = encode_node(task, node);
  tercel_error *refusal = task->status ? NULL : tercel_check_node(proto.data, proto.size, opset);
  free(proto.data);
  bool is_taken = !refusal && !task->status;
  if (refusal) task_log(task, provider->logger, ORT_LOGGING_LEVEL_INFO, tercel_error_message(refusal));
  tercel_error_release(refusal);
  return is_taken;
}

static bool is_supported(Task *task, const ExecutionProvider *provider, Opsets opsets, const OrtNode *node);

static bool has_only_supported(Task *task, const ExecutionProvider *provider, const OrtGraph *graph) {
  Nodes nodes = graph_nodes(task, graph);
  Opsets opsets = graph_opsets(task, graph);
  for (size_t i = 0; i < nodes.count; i++)
    if (!is_supported(task, provider, opsets, nodes.items[i])) return false;
  return true;
}

static bool is_supported(Task *task, const ExecutionProvider *provider, Opsets opsets, const OrtNode *node) {
  NodeNames names = node_names(task, node);
  const char *owner = NULL;
  if (!ORT_CALL(task, Node_GetEpName(node, &owner)) || (owner && *owner)) return false;
  if (!tercel_has_operator(names.domain, names.op) || options_exclude(provider, names.op)) return false;
  Subgraphs subgraphs = node_subgraphs(task, node);
  for (size_t i = 0; i < subgraphs.count; i++)
    if (!has_only_supported(task, provider, subgraphs.items[i])) return false;
  return has_plain_attributes(task, node) && is_accounted_for(task, provider, opsets, node);
}

// A compiled node of ONNX Runtime exchanges only tensors, and strings only in host memory.
static bool can_cross(const ClaimSurvey *survey, const OrtValueInfo *value) {
  Task *task = survey->task;
  const OrtTypeInfo *type = value_type(task, value);
  const OrtTensorTypeAndShapeInfo *tensor = NULL;
  ONNXTensorElementDataType element = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  enum ONNXType kind = ONNX_TYPE_UNKNOWN;
  if (!type || !ORT_CALL(task, GetOnnxTypeFromTypeInfo(type, &kind)) || kind != ONNX_TYPE_TENSOR) return false;
  (void)ORT_CALL(task, CastTypeInfoToTensorInfo(type, &tensor));
  (void)ORT_CALL(task, GetTensorElementType(tensor, &element));
  return element != ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING || value_is_constant(task, value) ||
         !survey->provider->device->memory_info;
}

static int compare_origins(const void *a, const void *b) {
  return strcmp(((const Origin *)a)->name, ((const Origin *)b)->name);
}

// ONNX Runtime 1.24 crashes when it is asked for the producer of some values, so the survey keeps its own index.
static SurveyedNode *producer_of(const ClaimSurvey *survey, const OrtValueInfo *value) {
  if (!value || !survey->origin_count) return NULL;
  Origin key = {value_name(survey->task, value), NULL};
  const Origin *found = bsearch(&key, survey->origins, survey->origin_count, sizeof key, compare_origins);
  return found ? found->producer : NULL;
}

static void enrol(ClaimSurvey *survey, Nodes nodes) {
  Task *task = survey->task;
  size_t outputs = 0;
  survey->members = task_scratch(task, nodes.count, sizeof *survey->members);
  for (; !task->status && survey->count < nodes.count; survey->count++) {
    const OrtNode *node = nodes.items[survey->count];
    SurveyedNode *member = &survey->members[survey->count];
    *member = (SurveyedNode){node,
                             {node_inputs(task, node), node_captures(task, node)},
                             node_outputs(task, node),
                             .is_claimed = is_supported(task, survey->provider, survey->opsets, node)};
    outputs += member->outputs.count;
  }
  survey->origins = task_scratch(task, outputs, sizeof *survey->origins);
  if (!survey->origins) return;
  for (SurveyedNode *member = survey->members; member < survey->members + survey->count; member++)
    for (size_t i = 0; i < member->outputs.count; i++)
      survey->origins[survey->origin_count++] = (Origin){value_name(task, member->outputs.items[i]), member};
  qsort(survey->origins, survey->origin_count, sizeof *survey->origins, compare_origins);
}

// Unclaims the producer and consumer of any value that would cross a part's boundary but is of a kind that cannot.
// Returns true if nothing changed.
static bool keeps_border(const ClaimSurvey *survey, SurveyedNode *user, SurveyedNode *producer,
                         const OrtValueInfo *value) {
  bool makes = producer && producer->is_claimed, uses = user && user->is_claimed;
  if (!value || (!makes && !uses) || (makes && uses && producer->stage == user->stage) || can_cross(survey, value))
    return true;
  if (makes) producer->is_claimed = false;
  if (uses) user->is_claimed = false;
  return false;
}

#define EACH_USE(value, member)                                                                                        \
  for (const Values *list = (member)->uses; list < (member)->uses + 2; list++)                                         \
    for (const OrtValueInfo **value = list->items; value && value < list->items + list->count; value++)

static bool is_passed_to_stage(const ClaimSurvey *survey, const OrtValueInfo *value, size_t stage) {
  const SurveyedNode *producer = producer_of(survey, value);
  if (producer ? producer->is_claimed && producer->stage == stage : value_is_constant(survey->task, value)) return true;
  for (const SurveyedNode *member = survey->members; member < survey->members + survey->count; member++)
    for (size_t i = 0; member->is_claimed && member->stage == stage && i < member->uses[0].count; i++)
      if (member->uses[0].items[i] == value) return true;
  return false;
}

// Older releases leave a value out of a part's inputs if only subgraphs use it. True if nothing changed.
static bool keeps_captures(const ClaimSurvey *survey) {
  bool is_settled = true;
  for (SurveyedNode *member = survey->members; member < survey->members + survey->count; member++)
    for (size_t i = 0; member->is_claimed && i < member->uses[1].count; i++)
      is_settled &= member->is_claimed = is_passed_to_stage(survey, member->uses[1].items[i], member->stage);
  return is_settled;
}

static bool assign_stages(const ClaimSurvey *survey, Values outputs) {
  bool is_settled = true;
  for (size_t i = 0; i < survey->count; i++) {
    SurveyedNode *member = &survey->members[i];
    member->stage = 0;
    EACH_USE (value, member) {
      const SurveyedNode *producer = producer_of(survey, *value);
      size_t stage = producer ? producer->stage + (member->is_claimed && !producer->is_claimed) : 0;
      if (stage > member->stage) member->stage = stage;
    }
    EACH_USE (value, member) is_settled &= keeps_border(survey, member, producer_of(survey, *value), *value);
  }
  for (size_t i = 0; i < outputs.count; i++)
    is_settled &= keeps_border(survey, NULL, producer_of(survey, outputs.items[i]), outputs.items[i]);
  return (is_settled && (survey->provider->handles_subgraphs || keeps_captures(survey))) || survey->task->status;
}

static void claim(Task *task, OrtEpGraphSupportInfo *claims, const OrtNode *const *nodes, size_t count) {
  OrtNodeFusionOptions options = {ORT_API_VERSION, .drop_constant_initializers = true};
  if (count) (void)ORT_CALL(task, GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(claims, nodes, count, &options));
}

static void claim_parts(const ClaimSurvey *survey, OrtEpGraphSupportInfo *claims) {
  Task *task = survey->task;
  SurveyedNode **parts = task_scratch(task, survey->count, sizeof *parts);
  const OrtNode **nodes = task_scratch(task, survey->count, sizeof *nodes);
  for (size_t i = survey->count; !task->status && i--;) {
    SurveyedNode *member = &survey->members[i];
    NodeNames names = node_names(task, member->node);
    if (member->is_claimed) {
      member->next_in_part = parts[member->stage];
      parts[member->stage] = member;
    } else if (ep_context_is_ours(task, member->node)) {
      claim(task, claims, &member->node, 1);
    } else {
      task_log(task, survey->provider->logger, ORT_LOGGING_LEVEL_INFO,
               task_text(task, "node '%s' (%s) is left to other providers", names.name, names.op));
    }
  }
  for (size_t stage = 0; !task->status && stage < survey->count; stage++) {
    size_t count = 0;
    for (const SurveyedNode *member = parts[stage]; member; member = member->next_in_part)
      nodes[count++] = member->node;
    claim(task, claims, nodes, count);
  }
}

// Subgraphs are offered before the node that holds them, which is better taken whole if it can be. Older releases
// give the parts of different graphs one name, and then fail.
static bool skips_subgraph(Task *task, const ExecutionProvider *provider, const OrtGraph *graph) {
  const OrtNode *parent = NULL;
  if (!ORT_CALL(task, Graph_GetParentNode(graph, &parent)) || !parent) return false;
  return !provider->handles_subgraphs ||
         (!options_exclude(provider, node_names(task, parent).op) && has_only_supported(task, provider, graph));
}

void claim_nodes(Task *task, const ExecutionProvider *provider, const OrtGraph *graph, OrtEpGraphSupportInfo *claims) {
  if (skips_subgraph(task, provider, graph)) return;
  ClaimSurvey survey = {.task = task, .provider = provider, .opsets = graph_opsets(task, graph)};
  enrol(&survey, graph_nodes(task, graph));
  Values outputs = graph_outputs(task, graph);
  while (!assign_stages(&survey, outputs)) continue;
  claim_parts(&survey, claims);
}
