// Walks a kernel, and prints its control flow, its synchronisation and the module around it.
#include <math.h>

#include "emit/wgsl/printer.h"
#include "kir/ops.h"

enum { LARGEST_HALF = 65504 };

const char *wgsl_argument(WgslPrinter *p, int word) {
  p->reads_arguments = true;
  return arena_printf(p->arena, "arguments[%d].%c", word / 4, "xyzw"[word % 4]);
}

// Named values are never constant expressions, in which overflow, infinity and NaN would be errors. A compiler
// may also assume that no float is infinite or NaN. So it must not see those, nor numbers that overflow as halves, nor
// the zero that would let it drop a product.
static const char *constant(WgslPrinter *p) {
  const KirInstruction *instruction = p->instruction;
  uint32_t bits = (uint32_t)instruction->attributes.bits;
  if (instruction->type == KIR_BOOL) return bits ? "true" : "false";
  if (instruction->type == KIR_I32) return arena_printf(p->arena, "%uu", bits);
  text_printf(&p->body, "let c%d = 0x%xu;\n", instruction->result, bits);
  double size = fabs(kir_real(KIR_F32, bits));
  bool is_harmless = size > 0 && size <= LARGEST_HALF;
  p->hides_values |= !is_harmless;
  return arena_printf(p->arena, "bitcast<f32>(c%d%s)", instruction->result, is_harmless ? "" : " ^ zero");
}

// The target's subgroup size is only a lower bound on the device's, so lanes are addressed within their aligned block.
static const char *shuffle(WgslPrinter *p) {
  p->has_shuffles = true;
  if (p->instruction->op == KIR_SHUFFLE_XOR)
    return arena_printf(p->arena, "subgroupShuffleXor(%s, %du)", wgsl_operand(p, 0),
                        p->instruction->attributes.lane_mask);
  int last = p->target->subgroup_size - 1;
  return arena_printf(p->arena, "subgroupShuffle(%s, (lane & ~%du) | (%s & %du))", wgsl_operand(p, 0), last,
                      wgsl_operand(p, 1), last);
}

static const char *begin_loop(WgslPrinter *p) {
  const char *counter = arena_printf(p->arena, "n%d", p->instruction->result);
  text_printf(&p->body, "for (var %s = %s; bitcast<i32>(%s) < bitcast<i32>(%s); %s += %s) {\n", counter,
              wgsl_operand(p, 0), counter, wgsl_operand(p, 1), counter, wgsl_operand(p, 2));
  return counter;
}

// Returns the expression for the result, unless there is none or it has been named.
static const char *print_instruction(WgslPrinter *p) {
  const KirAttributes *attributes = &p->instruction->attributes;
  switch (p->instruction->op) {
  case KIR_CONST: return constant(p);
  case KIR_PARAM: return wgsl_argument(p, attributes->param);
  case KIR_THREAD: return "thread";
  case KIR_GROUP: return arena_printf(p->arena, "group.%c", "xyz"[attributes->axis]);
  case KIR_GET: return arena_printf(p->arena, "r%d", attributes->variable);
  case KIR_SET: text_printf(&p->body, "r%d = %s;\n", attributes->variable, wgsl_operand(p, 0)); break;
  case KIR_FOR: return begin_loop(p);
  case KIR_IF: text_printf(&p->body, "if (%s) {\n", wgsl_operand(p, 0)); break;
  case KIR_ELSE: text_printf(&p->body, "} else {\n"); break;
  case KIR_END: text_printf(&p->body, "}\n"); break;
  case KIR_LOAD:
  case KIR_STORE:
  case KIR_ATOMIC: wgsl_print_access(p); break;
  case KIR_BARRIER:
  case KIR_SUBGROUP_BARRIER: text_printf(&p->body, "workgroupBarrier();\n"); break;
  case KIR_SHUFFLE:
  case KIR_SHUFFLE_XOR: return shuffle(p);
  default: return wgsl_scalar(p);
  }
  return NULL;
}

static void declare_variables(const WgslPrinter *p, Text *text) {
  static const char *const TYPES[] = {[KIR_BOOL] = "bool", [KIR_I32] = "u32", [KIR_F32] = "f32"};
  const KirKernel *kernel = p->kernel;
  bool *is_used = NEW(p->arena, bool, kernel->variables.count);
  for (const KirInstruction *i = kernel->code.items; i < kernel->code.items + kernel->code.count; i++)
    if (i->op == KIR_SET || i->op == KIR_GET) is_used[i->attributes.variable] = true;
  for (int i = 0; i < kernel->variables.count; i++)
    if (is_used[i]) text_printf(text, "var r%d: %s;\n", i, TYPES[kernel->variables.items[i]]);
}

static WgslModule assemble(const WgslPrinter *p, bool declares_subgroups) {
  Text text = {.arena = p->arena};
  int words = p->reads_arguments ? wgsl_argument_words(p, p->layout.count) : 0;
  if (p->has_halves) text_printf(&text, "enable f16;\n");
  // Every lane reaches each shuffle, but not always in a way that the compiler can prove.
  if (p->has_shuffles && declares_subgroups)
    text_printf(&text, "enable subgroups;\ndiagnostic(off, subgroup_uniformity);\n");
  wgsl_declare_memory(p, &text);
  if (words)
    text_printf(&text, "@group(0) @binding(%d) var<uniform> arguments: array<vec4u, %d>;\n", p->binding_count,
                (int)ceil_div(words, 4));
  wgsl_declare_functions(p, &text);
  text_printf(&text,
              "@compute @workgroup_size(%d)\n"
              "fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3u%s%s) {\n",
              p->kernel->threads, p->has_shuffles ? ", @builtin(subgroup_invocation_id) lane: u32" : "",
              p->hides_values ? ", @builtin(num_workgroups) groups: vec3u" : "");
  // Not from a comparison: Mesa folds constants through both of its outcomes, and then gets infinities wrong.
  if (p->hides_values) text_printf(&text, "let zero = groups.x - max(groups.x, 1u);\n");
  declare_variables(p, &text);
  text_printf(&text, "%s}\n", text_string(&p->body));
  return (WgslModule){text_string(&text), words};
}

WgslModule wgsl_print(Arena *arena, const KirKernel *kernel, const Target *target, WgslLayout layout,
                      bool declares_subgroups) {
  WgslPrinter printer = {.arena = arena,
                         .kernel = kernel,
                         .target = target,
                         .layout = layout,
                         .body = {.arena = arena},
                         .names = NEW(arena, const char *, kernel->values.count),
                         .sources = NEW(arena, const KirInstruction *, kernel->values.count)},
              *p = &printer;
  wgsl_survey_memory(p);
  for (int at = 0; at < kernel->code.count; at++) {
    p->instruction = &kernel->code.items[at];
    for (int i = 0; i < p->instruction->result_count; i++) p->sources[p->instruction->result + i] = p->instruction;
    const char *expression = print_instruction(p);
    if (!expression) continue;
    const char *name = p->names[p->instruction->result] = arena_printf(arena, "v%d", p->instruction->result);
    text_printf(&p->body, "let %s = %s;\n", name, expression);
  }
  return assemble(p, declares_subgroups);
}
