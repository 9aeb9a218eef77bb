// Walks a graph, a segment or host step at a time. All that a walk must remember is the next node and the slots.
#include "runtime/host_ops/host.h"
#include "runtime/station.h"

// Returns the node at which to go on.
static int execute_step(Context *context, const OnnxGraph *graph, int node) {
  context_heed_cancellation(context);
  Station *station = station_at(context, graph, node);
  Use *use = station_choose(context, station);
  use->calls = use->walk == context->walk ? use->calls + 1 : 1;
  use->walk = context->walk;
  const Variant *variant = use->variant;
  if (context->steps++ || variant->is_host_step) context->tape.is_valid = false;
  if (variant->is_host_step) {
    host_step_run(context, &graph->nodes[node], &station->site->alone);
    return node + 1;
  }
  launch_segment(context, station, use);
  return variant->segment->end_node;
}

void execute_nodes(Context *context, const OnnxGraph *graph) {
  for (int node = 0; node < graph->node_count;) node = execute_step(context, graph, node);
}
