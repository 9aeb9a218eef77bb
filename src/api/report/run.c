// The reports of what a run did: its kernels, their cost and their code.
#include "api/report/report.h"
#include "kernels/kernels.h"

typedef struct RunReport {
  Json *json;
  Arena *scratch;
  const Context *context;
  RunTopic topic;
  Table weights_seen;
  Explainer explainer; // of the segment being written
  int64_t kernel_count, weight_bytes, streamed_bytes, arena_bytes;
  double microseconds;
} RunReport;

static void write_kernel(RunReport *writer, const BoundVariant *bound, const KernelInfo *kernels, int index) {
  Json *json = writer->json;
  const KernelInfo *kernel = &kernels[index];
  const Step *step = bound->variant->plan->steps.items[kernel->step];
  const char *name = kernel->name;
  if (kernel->launch && kernel->launch->alternative && bound->latest && writer->topic != TOPIC_CODE)
    name = kernel->set->kernels.items[launch_for_sizes(kernel->launch, bound->latest->sizes)->kernel]->name;
  json_string(json, "name", name);
  if (writer->topic == TOPIC_CODE) {
    json_string(json, "code", kernel->code);
    return;
  }
  json_string(json, "step", step_kind_name(step->kind));
  json_open(json, "nodes", '[');
  for (int i = 0; i < step->origins.count; i++) json_string(json, NULL, step->origins.items[i]);
  json_close(json, ']');
  json_integer(json, "shared_bytes", kernel->shared_bytes);
  report_notes(json, &writer->explainer, kernel);
  if (writer->topic != TOPIC_PROFILE) return;
  json_decimal(json, "microseconds", bound->microseconds[index]);
  json_integer(json, "calls", bound->calls * (int64_t)region_repeats(step->region, bound->latest->sizes));
  const KernelInfo *all;
  bool is_last = index + 1 == writer->context->device->ops->kernels(bound->variant->program, &all) ||
                 kernel[1].step != kernel->step;
  const Plan *plan = bound->variant->plan;
  Work work = report_cost(json, plan->steps.items + kernel->step, bound->latest->sizes, is_last);
  double calls = (double)bound->calls;
  report_roofline(json, writer->context->device, plan, step, (Work){work.flops * calls, work.bytes * calls},
                  bound->microseconds[index]);
  writer->microseconds += bound->microseconds[index];
}

static void count_weights(RunReport *writer, const Variant *variant) {
  for (int i = 0; i < variant->plan->buffers.count; i++) {
    const Buffer *buffer = variant->plan->buffers.items[i];
    if (buffer->kind != BUFFER_WEIGHT) continue;
    WeightHome home = residency_hold(writer->scratch, variant->weights->places[i]);
    uint64_t address[] = {(uintptr_t)home.memory.block, home.memory.offset};
    if (table_get(&writer->weights_seen, address, sizeof address)) continue;
    table_put(writer->scratch, &writer->weights_seen, address, sizeof address, writer);
    writer->weight_bytes += (int64_t)buffer_bytes(buffer, NULL);
    writer->streamed_bytes += home.is_on_host ? (int64_t)buffer_bytes(buffer, NULL) : 0;
  }
}

static int64_t workspace_bytes(const RunReport *writer, const BoundVariant *bound) {
  if (!bound->latest && bound->variant->size_count) return 0;
  MemoryPlan *memory_plan = memory_plan_create(writer->scratch, bound->variant->plan);
  memory_plan_fit(memory_plan, bound->latest ? bound->latest->sizes : NULL);
  return (int64_t)(memory_plan->bytes + bound->weights.window_bytes);
}

static void write_segment(RunReport *writer, const BoundVariant *bound) {
  Json *json = writer->json;
  const Variant *variant = bound->variant;
  json_open(json, NULL, '{');
  if (writer->topic == TOPIC_CODE) {
    Text dump = {.arena = writer->scratch};
    plan_dump(&dump, variant->plan);
    json_string(json, "plan", text_string(&dump));
  } else {
    int64_t bytes = workspace_bytes(writer, bound);
    json_string(json, "graph", variant->graph->name ? variant->graph->name : "");
    json_integer(json, "first_node", variant->first_node);
    json_integer(json, "end_node", variant->segment->end_node);
    json_boolean(json, "specialized", variant->is_specialized);
    json_integer(json, "arena_bytes", bytes);
    writer->arena_bytes = MAX(writer->arena_bytes, bytes);
    count_weights(writer, variant);
    explainer_init(&writer->explainer, writer->scratch, variant->plan);
  }
  const KernelInfo *kernels = NULL;
  int count = variant->program ? writer->context->device->ops->kernels(variant->program, &kernels) : 0;
  json_open(json, "kernels", '[');
  for (int i = 0; i < count; i++) {
    json_open(json, NULL, '{');
    write_kernel(writer, bound, kernels, i);
    json_close(json, '}');
  }
  json_close(json, ']');
  json_close(json, '}');
  writer->kernel_count += count;
}

static void write_host_step(Json *json, const OnnxNode *node) {
  json_open(json, NULL, '{');
  json_string(json, "node", node->name);
  json_string(json, "op", node->op);
  json_close(json, '}');
}

static void write_steps(RunReport *writer, bool on_host) {
  const Context *context = writer->context;
  json_open(writer->json, on_host ? "host_steps" : "segments", '[');
  for (int i = 0; i < context->dispatch.entries.count; i++) {
    const DispatchEntry *entry = context->dispatch.entries.items[i];
    for (const BoundVariant *bound = entry->variants; bound < entry->variants + entry->variant_count; bound++) {
      if (bound->traversal != context->run.traversal || bound->variant->is_host_step != on_host) continue;
      if (on_host) {
        write_host_step(writer->json, &entry->graph->nodes[entry->node]);
        break;
      }
      write_segment(writer, bound);
    }
  }
  json_close(writer->json, ']');
}

void report_run(Json *json, Context *context, RunTopic topic) {
  const Session *session = context->session;
  const OnnxGraph *graph = session->model->graph;
  if (!context->run.traversal && graph->node_count) dispatch_entry(context, graph, 0); // what opening compiled is there
  RunReport writer = {.json = json, .scratch = json->text.arena, .context = context, .topic = topic};
  write_steps(&writer, false);
  if (topic == TOPIC_CODE) return;
  write_steps(&writer, true);
  json_string(json, "provider", session->device->provider);
  json_string(json, "device", session->device->name);
  json_string(json, "driver", session->device->driver);
  json_string(json, "target", session->device->target.name);
  json_string(json, "precision", precision_name(session->settings.precision));
  json_integer(json, "kernel_count", writer.kernel_count);
  json_integer(json, "weight_bytes", writer.weight_bytes);
  json_integer(json, "streamed_bytes", writer.streamed_bytes);
  json_integer(json, "arena_bytes", writer.arena_bytes);
  if (topic == TOPIC_PROFILE) json_decimal(json, "microseconds", writer.microseconds);
}
