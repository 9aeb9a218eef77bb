// The frame of a PTX module: declarations, registers and control flow.
#include "emit/ptx/ptx.h"

#include <stdarg.h>
#include <string.h>

#include "emit/ptx/printer.h"
#include "kir/attributes.h"

typedef struct PtxType {
  const char *as_signed, *as_unsigned, *as_bits;
  int register_class;
} PtxType;

static const PtxType TYPES[] = {
    [KIR_BOOL] = {"pred", "pred", "pred", 0}, [KIR_I32] = {"s32", "u32", "b32", 1},
    [KIR_I64] = {"s64", "u64", "b64", 2},     [KIR_F32] = {"f32", "f32", "b32", 1},
    [KIR_F64] = {"f64", "f64", "b64", 2},
};
static const char *const CLASS_PREFIXES[] = {"%p", "%r", "%d"};
static const char *const CLASS_TYPES[] = {"pred", "b32", "b64"};

static const PtxType *type_of(const PtxPrinter *p, Val value) { return &TYPES[p->kernel->values.items[value]]; }

static void print_register(Text *text, const PtxPrinter *p, Val value) {
  text_printf(text, "%s%d", CLASS_PREFIXES[type_of(p, value)->register_class], p->registers[value]);
}

const char *ptx_register(const PtxPrinter *p, Val value) {
  Text text = {.arena = p->arena};
  print_register(&text, p, value);
  return text.chars;
}

// Lists `values`, or without them the values from `first` on.
static const char *list_registers(const PtxPrinter *p, const Val *values, Val first, int count) {
  Text text = {.arena = p->arena};
  for (int i = 0; i < count; i++) {
    text_printf(&text, "%s", i ? ", " : "{");
    print_register(&text, p, values ? values[i] : first + i);
  }
  text_printf(&text, "}");
  return text.chars;
}

const char *ptx_operands(const PtxPrinter *p, int first, int count) {
  return list_registers(p, p->instruction->operands + first, 0, count);
}

const char *ptx_results(const PtxPrinter *p) {
  return list_registers(p, NULL, p->instruction->result, p->instruction->result_count);
}

const char *ptx_variables(const PtxPrinter *p, int64_t first, int64_t count) {
  Text text = {.arena = p->arena};
  for (int i = 0; i < count; i++) text_printf(&text, "%s%%v%d", i ? ", " : "{", (int)first + i);
  text_printf(&text, "}");
  return text.chars;
}

const char *ptx_number(const PtxPrinter *p, int64_t number) {
  return arena_printf(p->arena, "%lld", (long long)number);
}

static const char *label_name(const PtxPrinter *p, int label) { return arena_printf(p->arena, "$L%d", label); }
const char *ptx_new_label(PtxPrinter *p) { return label_name(p, p->label_count++); }

bool ptx_is_constant(const PtxPrinter *p, Val value, int64_t *number) {
  const KirInstruction *source = p->sources[value];
  if (source->op != KIR_CONST) return false;
  *number = kir_signed(source->type, (uint64_t)source->attributes.bits);
  return true;
}

static void print_field(PtxPrinter *p, char field) {
  const KirInstruction *instruction = p->instruction;
  if (field == 'r' || (field >= '0' && field <= '9')) {
    print_register(&p->body, p, field == 'r' ? instruction->result : instruction->operands[field - '0']);
    return;
  }
  const PtxType *type = strchr("SUB", field) ? &TYPES[instruction->type] : type_of(p, instruction->operands[0]);
  text_printf(&p->body, "%s",
              strchr("sS", field)   ? type->as_signed
              : strchr("uU", field) ? type->as_unsigned
                                    : type->as_bits);
}

// Prints the attribute whose name starts at `name` and ends before a brace. Returns the name's length.
static size_t print_attribute(PtxPrinter *p, const char *name) {
  size_t length = strcspn(name, "}");
  const KirField *field = kir_fields(p->instruction->op);
  while (field->name && (strncmp(field->name, name, length) != 0 || field->name[length])) field++;
  CHECK(field->name);
  text_printf(&p->body, "%lld", (long long)kir_field_value(p->instruction, field));
  return length;
}

// Prints one instruction of a pattern, and returns the rest.
static const char *print_one(PtxPrinter *p, const char *pattern, va_list *arguments) {
  text_printf(&p->body, "  ");
  if (*pattern == '?' && p->instruction->operands[1])
    text_printf(&p->body, "@%s ", ptx_register(p, p->instruction->operands[1]));
  for (pattern += *pattern == '?';; pattern += 2) {
    size_t plain = strcspn(pattern, "$#;");
    text_printf(&p->body, "%.*s", (int)plain, pattern);
    pattern += plain;
    if (!*pattern || *pattern == ';') break;
    if (*pattern == '#')
      pattern += print_attribute(p, pattern + 2) + 1;
    else if (pattern[1] == '?')
      text_printf(&p->body, "%s", va_arg(*arguments, const char *));
    else
      print_field(p, pattern[1]);
  }
  text_printf(&p->body, ";\n");
  return pattern + strspn(pattern, "; ");
}

void ptx_emit(PtxPrinter *p, const char *pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  while (*pattern) pattern = print_one(p, pattern, &arguments);
  va_end(arguments);
}

bool ptx_derive(PtxPrinter *p, const int64_t key[3], KirType type, const char **name) {
  int register_class = TYPES[type].register_class;
  PtxDerived *derived = table_get(&p->derived, key, 3 * sizeof *key);
  bool is_new = !derived || !derived->is_visible;
  if (is_new) {
    derived = NEW(p->arena, PtxDerived, 1);
    *derived = (PtxDerived){p->register_counts[register_class]++, true};
    table_put(p->arena, &p->derived, key, 3 * sizeof *key, derived);
    LIST_PUSH(p->arena, &p->visible_derived, derived);
  }
  *name = arena_printf(p->arena, "%s%d", CLASS_PREFIXES[register_class], derived->number);
  return is_new;
}

// A block has two labels: the top of its loop or its `else`, and its end.
static void open_block(PtxPrinter *p) {
  PtxBlock block = {p->instruction, p->label_count, p->visible_derived.count, false};
  const char *inner = ptx_new_label(p), *end = ptx_new_label(p);
  LIST_PUSH(p->arena, &p->blocks, block);
  if (p->instruction->op == KIR_IF) {
    ptx_emit(p, "@!$0 bra $?", inner);
    return;
  }
  ptx_emit(p, "mov.$b $r, $0; setp.ge.$s %q, $r, $1; @%q bra $?", end);
  text_printf(&p->body, "%s:\n  .pragma \"nounroll\";\n", inner);
}

static void close_block(PtxPrinter *p) {
  CHECK(p->blocks.count);
  PtxBlock *block = &p->blocks.items[p->blocks.count - 1];
  const char *inner = label_name(p, block->label), *end = label_name(p, block->label + 1);
  while (p->visible_derived.count > block->derived_before)
    p->visible_derived.items[--p->visible_derived.count]->is_visible = false;
  if (p->instruction->op == KIR_ELSE) {
    block->has_else = true;
    ptx_emit(p, "bra $?", end);
    text_printf(&p->body, "%s:\n", inner);
    return;
  }
  p->blocks.count--;
  p->instruction = block->head;
  bool is_loop = block->head->op == KIR_FOR;
  if (is_loop) ptx_emit(p, "add.$s $r, $r, $2; setp.lt.$s %q, $r, $1; @%q bra $?", inner);
  text_printf(&p->body, "%s:\n", is_loop || block->has_else ? end : inner);
}

static void print_instruction(PtxPrinter *p, const KirInstruction *instruction) {
  p->instruction = instruction;
  for (int i = 0; i < instruction->result_count; i++) {
    p->sources[instruction->result + i] = instruction;
    p->registers[instruction->result + i] = p->register_counts[TYPES[instruction->type].register_class]++;
  }
  if (instruction->op == KIR_FOR || instruction->op == KIR_IF)
    open_block(p);
  else if (instruction->op == KIR_ELSE || instruction->op == KIR_END)
    close_block(p);
  else
    CHECK(ptx_print_scalar(p) || ptx_print_memory(p) || ptx_print_cooperative(p));
}

// The oldest PTX that knows the architecture and all that is printed for it.
static int ptx_version(int architecture) {
  static const struct {
    int up_to;
    int version; // 84 for PTX 8.4
  } VERSIONS[] = {{70, 60},  {72, 61},  {75, 70},  {87, 74},  {89, 78}, {90, 81},
                  {100, 86}, {103, 88}, {110, 90}, {120, 87}, {121, 88}};
  int i = 0;
  while (i < COUNT_OF(VERSIONS) - 1 && architecture > VERSIONS[i].up_to) i++;
  return VERSIONS[i].version;
}

static void print_signature(Text *text, const KirKernel *kernel) {
  int count = 0;
  text_printf(text, ".visible .entry %s(", kernel->name);
  for (int i = 0; i < kernel->maps.count; i++)
    text_printf(text, "%s\n  .param .align 64 .b8 map%d[128]", count++ ? "," : "", i);
  for (int i = 0; i < kernel->buffers.count; i++)
    text_printf(text, "%s\n  .param .b64 buffer%d", count++ ? "," : "", i);
  for (int i = 0; i < kernel->params.count; i++)
    text_printf(text, "%s\n  .param .%s param%d", count++ ? "," : "", TYPES[kernel->params.items[i]].as_bits, i);
  text_printf(text, ")\n");
}

static void print_header(Text *text, const PtxPrinter *p) {
  const KirKernel *kernel = p->kernel;
  int version = MAX(ptx_version(p->target->architecture), p->least_version);
  text_printf(text, ".version %d.%d\n.target sm_%d%s\n.address_size 64\n\n", version / 10, version % 10,
              p->target->architecture, p->target->is_specific ? "a" : "");
  if (kernel->shared_bytes) text_printf(text, ".extern .shared .align 1024 .b8 shared_block[];\n\n");
  print_signature(text, kernel);
  text_printf(text, ".reqntid %d, 1, 1\n", kernel->threads);
  // The assembler ignores setmaxnreg unless registers are capped at entry.
  int groups = MAX(kernel->groups_per_sm, (int)p->uses[KIR_SET_REGISTERS]);
  if (groups) text_printf(text, ".minnctapersm %d\n", MIN(groups, p->target->sm_threads / kernel->threads));
  if (kernel->cluster_size > 1)
    text_printf(text, ".explicitcluster\n.reqnctapercluster %d, 1, 1\n", kernel->cluster_size);
}

static void print_prologue(Text *text, const PtxPrinter *p) {
  const KirKernel *kernel = p->kernel;
  text_printf(text, "  .reg .pred %%q;\n  .reg .b16 %%h<3>;\n  .reg .b32 %%t<2>, %%shared;\n  .reg .b64 %%w;\n");
  for (int i = 0; i < COUNT_OF(CLASS_TYPES); i++)
    if (p->register_counts[i])
      text_printf(text, "  .reg .%s %s<%d>;\n", CLASS_TYPES[i], CLASS_PREFIXES[i], p->register_counts[i]);
  for (int i = 0; i < kernel->variables.count; i++)
    text_printf(text, "  .reg .%s %%v%d;\n", TYPES[kernel->variables.items[i]].as_bits, i);
  text_printf(text, "  mov.u32 %%shared, %s;\n", kernel->shared_bytes ? "shared_block" : "0");
  for (int i = 0; i < kernel->maps.count; i++)
    text_printf(text, "  .reg .b64 %%map%d;\n  mov.b64 %%w, map%d;\n  cvta.param.u64 %%map%d, %%w;\n", i, i, i);
  for (int i = 0; i < kernel->buffers.count; i++)
    text_printf(text, "  .reg .b64 %%base%d;\n  ld.param.b64 %%w, [buffer%d];\n  cvta.to.global.u64 %%base%d, %%w;\n",
                i, i, i);
}

typedef struct PrintCall {
  Text *text;
  const KirKernel *kernel;
  const Target *target;
} PrintCall;

static void print_module(Arena *scratch, void *context) {
  PrintCall *call = context;
  const KirKernel *kernel = call->kernel;
  PtxPrinter p = {.arena = scratch,
                  .body = {.arena = scratch},
                  .kernel = kernel,
                  .target = call->target,
                  .sources = NEW(scratch, const KirInstruction *, kernel->values.count),
                  .registers = NEW(scratch, int, kernel->values.count)};
  for (int at = 0; at < kernel->code.count; at++) p.uses[kernel->code.items[at].op] = true;
  for (int at = 0; at < kernel->code.count; at++) print_instruction(&p, &kernel->code.items[at]);
  print_header(call->text, &p);
  text_printf(call->text, "{\n");
  print_prologue(call->text, &p);
  text_printf(call->text, "%s  ret;\n}\n", text_string(&p.body));
}

void ptx_print(Text *text, const KirKernel *kernel, const Target *target) {
  with_scratch_arena(print_module, &(PrintCall){text, kernel, target});
}
