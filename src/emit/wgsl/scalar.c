// Arithmetic, comparisons and conversions as WGSL.
#include <string.h>

#include "emit/wgsl/printer.h"

// By the type of the first operand. $N is an operand, and #N the same as a signed integer.
static const struct {
  const char *integer, *real, *boolean;
} FORMS[KIR_OP_COUNT] = {
    [KIR_ADD] = {"$0 + $1", "$0 + $1", NULL},
    [KIR_SUB] = {"$0 - $1", "$0 - $1", NULL},
    [KIR_MUL] = {"$0 * $1", "$0 * $1", NULL},
    [KIR_DIV] = {"bitcast<u32>(#0 / #1)", "$0 / $1", NULL},
    [KIR_UDIV] = {"$0 / $1", NULL, NULL},
    [KIR_UREM] = {"$0 % $1", NULL, NULL},
    [KIR_UMULHI] = {"high_product($0, $1)", NULL, NULL},
    [KIR_FMA] = {NULL, "fma($0, $1, $2)", NULL},
    [KIR_MIN] = {"bitcast<u32>(min(#0, #1))", "min($0, $1)", NULL},
    [KIR_MAX] = {"bitcast<u32>(max(#0, #1))", "max($0, $1)", NULL},
    [KIR_UMIN] = {"min($0, $1)", NULL, NULL},
    [KIR_UMAX] = {"max($0, $1)", NULL, NULL},
    [KIR_NEG] = {"0u - $0", "-$0", NULL},
    [KIR_ABS] = {"bitcast<u32>(abs(#0))", "abs($0)", NULL},
    [KIR_AND] = {"$0 & $1", NULL, "$0 & $1"},
    [KIR_OR] = {"$0 | $1", NULL, "$0 | $1"},
    [KIR_XOR] = {"$0 ^ $1", NULL, "$0 != $1"},
    [KIR_NOT] = {"~$0", NULL, "!$0"},
    [KIR_SHL] = {"$0 << $1", NULL, NULL},
    [KIR_SHR] = {"bitcast<u32>(#0 >> $1)", NULL, NULL},
    [KIR_USHR] = {"$0 >> $1", NULL, NULL},
    [KIR_FLOOR] = {NULL, "floor($0)", NULL},
    [KIR_CEIL] = {NULL, "ceil($0)", NULL},
    [KIR_ROUND] = {NULL, "round($0)", NULL},
    [KIR_TRUNC] = {NULL, "trunc($0)", NULL},
    [KIR_SQRT] = {NULL, "sqrt($0)", NULL},
    [KIR_FAST_EXP2] = {NULL, "exp2($0)", NULL},
    [KIR_FAST_RCP] = {NULL, "1f / $0", NULL},
    [KIR_FAST_RSQRT] = {NULL, "inverseSqrt($0)", NULL},
    [KIR_EQ] = {"$0 == $1", "$0 == $1", NULL},
    [KIR_NE] = {"$0 != $1", "!($0 == $1)", NULL}, // compilers make != false for NaN
    [KIR_LT] = {"#0 < #1", "$0 < $1", NULL},
    [KIR_LE] = {"#0 <= #1", "$0 <= $1", NULL},
    [KIR_ULT] = {"$0 < $1", NULL, NULL},
    [KIR_SELECT] = {NULL, NULL, "select($2, $1, $0)"},
    [KIR_CONVERT] = {"f32(#0)", "bitcast<u32>(i32($0))", NULL},
    [KIR_UCONVERT] = {"f32($0)", "u32($0)", NULL},
    [KIR_BITCAST] = {"bitcast<f32>($0)", "bitcast<u32>($0)", NULL},
    [KIR_PACK_HALVES] = {NULL, "pack2x16float(vec2f(vec2h(vec2f($0, $1))))", NULL},
};

static bool is_constant(const WgslPrinter *p, Val value) { return p->sources[value]->op == KIR_CONST; }

static bool is_sum(const KirInstruction *i) {
  return i->type == KIR_F32 && (i->op == KIR_ADD || i->op == KIR_SUB || i->op == KIR_FMA);
}

static bool adds_constant(const WgslPrinter *p, const KirInstruction *sum) {
  return is_constant(p, sum->operands[sum->operand_count - 1]) ||
         (sum->op != KIR_FMA && is_constant(p, sum->operands[0]));
}

// WGSL lets a compiler regroup sums, and so cancel a rounding that the kernel counts on, as in (x + c) - c.
static bool invites_regrouping(const WgslPrinter *p, const KirInstruction *outer, int place) {
  const KirInstruction *inner = p->sources[outer->operands[place]];
  if (outer->op == KIR_UNPACK_HALF) return inner->op == KIR_PACK_HALVES;
  if (!is_sum(outer) || !is_sum(inner) || (outer->op == KIR_FMA && place < 2)) return false;
  bool invites = (outer->op == KIR_SUB && inner->op == KIR_SUB) || (adds_constant(p, outer) && adds_constant(p, inner));
  for (int i = 0; i < outer->operand_count; i++)
    for (int j = 0; j < inner->operand_count; j++) invites |= outer->operands[i] == inner->operands[j];
  return invites;
}

// x - x and x / x are NaN for an infinite x.
static bool invites_cancelling(const KirInstruction *i, int place) {
  return i->type == KIR_F32 && (i->op == KIR_SUB || i->op == KIR_DIV) && place && i->operands[0] == i->operands[1];
}

// Such an operand is XORed with a zero that the compiler cannot see.
static const char *operand_of(WgslPrinter *p, int place) {
  const char *name = wgsl_operand(p, place);
  if (!invites_regrouping(p, p->instruction, place) && !invites_cancelling(p->instruction, place)) return name;
  p->hides_values = true;
  bool is_word = p->instruction->op == KIR_UNPACK_HALF;
  return arena_printf(p->arena, is_word ? "%s ^ zero" : "bitcast<f32>(bitcast<u32>(%s) ^ zero)", name);
}

// The forms that the table cannot tell apart, or NULL.
static const char *special_form(const WgslPrinter *p, KirType from) {
  const KirInstruction *instruction = p->instruction;
  const Val *x = instruction->operands;
  const KirInstruction *second = instruction->operand_count > 1 && is_constant(p, x[1]) ? p->sources[x[1]] : NULL;
  switch (instruction->op) {
  case KIR_CONVERT:
  case KIR_UCONVERT:
  case KIR_BITCAST: return from == instruction->type ? "$0" : NULL;
  case KIR_UNPACK_HALF: return instruction->attributes.packed.half ? "unpack2x16float($0).y" : "unpack2x16float($0).x";
  // A compiler may assume that no float is NaN, so the bits are asked.
  case KIR_EQ: return from == KIR_F32 && x[0] == x[1] ? "(bitcast<u32>($0) << 1u) <= 0xff000000u" : NULL;
  case KIR_NE: return from == KIR_F32 && x[0] == x[1] ? "(bitcast<u32>($0) << 1u) > 0xff000000u" : NULL;
  // These may give any value, but a compiler that sees the constant refuses them.
  case KIR_DIV:
  case KIR_UDIV:
  case KIR_UREM: return from == KIR_I32 && second && !second->attributes.bits ? "$0" : NULL;
  case KIR_SHL:
  case KIR_SHR:
  case KIR_USHR: return second && second->attributes.bits >= 32 ? "$0" : NULL;
  default: return NULL;
  }
}

const char *wgsl_scalar(WgslPrinter *p) {
  const KirInstruction *instruction = p->instruction;
  KirOp op = instruction->op;
  KirType from = instruction->operand_count ? p->kernel->values.items[instruction->operands[0]] : KIR_VOID;
  const char *form = special_form(p, from);
  if (!form) form = from == KIR_BOOL ? FORMS[op].boolean : from == KIR_F32 ? FORMS[op].real : FORMS[op].integer;
  if (!form || kir_type_bits(instruction->type) > 32)
    fail(ERROR_INTERNAL, "internal error in kernel %s: WGSL has no %s", p->kernel->name, kir_op_info(op)->name);
  p->has_halves |= op == KIR_PACK_HALVES;
  p->has_high_products |= op == KIR_UMULHI;
  Text text = {.arena = p->arena};
  for (size_t plain; form[plain = strcspn(form, "$#")]; form += plain + 2) {
    const char *operand = operand_of(p, form[plain + 1] - '0');
    text_printf(&text, form[plain] == '#' ? "%.*sbitcast<i32>(%s)" : "%.*s%s", (int)plain, form, operand);
  }
  text_printf(&text, "%s", form);
  return text_string(&text);
}

void wgsl_declare_functions(const WgslPrinter *p, Text *text) {
  if (!p->has_high_products) return;
  text_printf(text, "fn high_product(a: u32, b: u32) -> u32 {\n"
                    "let middle = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);\n"
                    "let other = (a & 0xffffu) * (b >> 16u) + (middle & 0xffffu);\n"
                    "return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u);\n"
                    "}\n");
}
