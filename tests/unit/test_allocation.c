// Fails each allocation in turn.
#include "rigs/sweep_rig.h"

ON_BOTH(compiled_nodes_survive) { sweep(provider, rotating_graph(arena, "n 4")); }

// The same result, from the second of two passes of a loop that sends its input through a sequence.
static Message looping_graph(Arena *arena) {
  Message body = new_message(arena), attribute = new_message(arena);
  add_input(&body, "pass", TERCEL_INT64, "");
  add_input(&body, "on", TERCEL_BOOL, "");
  add_input(&body, "old", TERCEL_FLOAT32, NULL);
  add_node(&body, "SequenceConstruct", "twice x x", "three");
  add_node(&body, "SequenceErase", "three", "both");
  add_node(&body, "SequenceAt", "both pass", "chosen");
  add_node(&body, "Add", "chosen twice", "new");
  add_output(&body, "on", TERCEL_BOOL);
  add_output(&body, "new", TERCEL_FLOAT32);
  put_text(&attribute, 1, "body");
  put_message(&attribute, 6, body);
  Message loop = new_node(arena, "Loop", "rank on_entry x", "looped"), graph = new_message(arena);
  put_message(&loop, 5, attribute);
  add_node(&graph, "Shape", "x", "shape");
  add_node(&graph, "Size", "shape", "rank");
  add_node(&graph, "Equal", "rank rank", "on_entry");
  put_message(&graph, 1, loop);
  add_output(&graph, "looped", TERCEL_FLOAT32);
  Message rest = rotating_graph(arena, "n 4");
  for (int i = 0; i < rest.bytes.count; i++) LIST_PUSH(arena, &graph.bytes, rest.bytes.items[i]);
  return graph;
}

ON_BOTH(host_steps_survive) { sweep(provider, looping_graph(arena)); }

UNIT_MAIN(BOTH(compiled_nodes_survive), BOTH(host_steps_survive))
