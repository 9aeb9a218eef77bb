// Prints docs/operators.md from the operator table.
#include <stdio.h>

#include "onnx/lower/operators.h"

static const char INTRODUCTION[] =
    "# Operators\n"
    "\n"
    "A model runs if each of its operators is listed here, is a function that the model defines, or is registered\n"
    "through the [C interface](c-api.md). Its IR version does not matter. Each node follows the opset that the model\n"
    "imports. `tercel inspect MODEL` lists what a model lacks, and which of its nodes are host steps.\n"
    "\n"
    "Tercel ignores no part of a node. A model does not open if a node has an input, an attribute, a value or a used\n"
    "output that its signature below does not allow, if its opset lies outside the known range, or if the model does\n"
    "not import its domain (`com.microsoft` has one version, and needs no import).\n"
    "The error names each such node and the reason. Empty inputs, unused outputs,\n"
    "`consumed_inputs` and attributes that begin with `__` are always allowed.\n"
    "\n"
    "A signature reads `inputs -> outputs : attributes`.\n"
    "\n"
    "| word | meaning |\n"
    "|---|---|\n"
    "| `name` | implemented |\n"
    "| `~name` | allowed; it has no effect on results, or is used only where it has one |\n"
    "| `!name` | refused |\n"
    "| `name*` | any number of inputs or outputs |\n"
    "| `name=a\\|b` | only with these values |\n"
    "| `name@..6`, `name@7..` | only up to opset 6, only from opset 7 |\n"
    "\n"
    "| runs on | meaning |\n"
    "|---|---|\n"
    "| device | it is lowered to primitives, which every provider runs and fuses with their neighbours |\n"
    "| host | it has no parallel form; the subgraph of SequenceMap runs on the device |\n"
    "\n"
    "- Constant nodes are read as initialisers.\n"
    "- An operator on strings or absent optionals is a host step, whatever its row says. So is one on a sequence, "
    "unless\n"
    "  that is [made and used up within a segment](architecture.md#loops).\n"
    "- The branch that an If takes is compiled into the graph around it, unless that branch has a host step or must\n"
    "  read a size back. The If is then a host step.\n"
    "- Where a size depends on data, as after NonZero, a GPU [keeps it on the "
    "device](architecture.md#sizes-from-data)\n"
    "  until a node must know it.\n"
    "- Tensors have at most 12 axes, and convolutions at most 3 spatial axes. Complex types and maps are not "
    "supported.\n"
    "\n"
    "| operators | behaviour |\n"
    "|---|---|\n"
    "| If, Loop, Scan | some forms are [host steps](c-api.md), whose subgraphs still run on the device |\n"
    "| DFT | an open length compiles once up to 512, and once for each power of two above |\n"
    "| NonMaxSuppression | a host step, except on CUDA |\n"
    "| random operators, Dropout in training | new numbers in each run, for one small host step. With a `seed`, a new "
    "session repeats them |\n"
    "| MatMulInteger, ConvInteger, their QLinear forms | the sums are exact at every `--precision` |\n"
    "| Conv and the pools | a window that is larger than the padded input is an error, unless that input is empty |\n"
    "| AveragePool | `count_include_pad` counts the pads, and not the further cells that `ceil_mode` reaches |\n"
    "| Resize | `nearest` rounds exactly, given sizes or scales that are multiples of 1/256; other scales and crops "
    "round in float32. `antialias` with `sizes`, and a kept aspect ratio, compile again for each input size |\n"
    "| ReduceMean of integers | exact, and cut toward zero |\n"
    "| TopK | NaN is the largest value |\n"
    "| Cast to 4-bit and 2-bit integers | a value out of range keeps its low bits |\n"
    "| DequantizePacked | all formats but the IQ1, IQ2 and IQ3 families |\n"
    "| Affine, Crop, DynamicSlice, ImageScaler, ParametricSoftplus, Scale, ScaledTanh, MeanVarianceNormalization "
    "before opset 9 | ONNX has withdrawn them; they mean what they do in ONNX Runtime |\n"
    "| Attention, GroupQueryAttention | soft-capping and outputs of scores run outside the fused attention kernels |\n"
    "| GroupQueryAttention | attention reads a quantised cache through a dequantised copy of the tokens held |\n"
    "| QMoE | without `weights_prepacked`, the shapes tell CUTLASS's layout from the plain one; if all matrices are "
    "square, they are plain. `normalize_routing_weights` holds as in MoE, though ONNX Runtime on the CPU always "
    "normalises |\n"
    "| PagedAttention | a GPU reads the blocks in place for up to 16 new tokens of a sequence. Otherwise attention "
    "reads a copy of them, whose cost follows the table's width |\n"
    "| PagedAttention, GatedDeltaNet | a ragged batch of more than 16 tokens reads its lengths back from the device |\n"
    "| SparseAttention | the blocks that a layout leaves out are masked |\n"
    "| QAttention | `do_rotary` is refused |\n"
    "| MultiHeadAttention | `unidirectional` needs one query, or as many new keys as queries |\n"
    "\n"
    "This page is generated: `make test-build && build/list-operators > docs/operators.md`.\n";

static void print_page(Arena *arena, void *context) {
  (void)context;
  Text tables = {.arena = arena};
  operators_describe(arena, &tables);
  printf("%s%s", INTRODUCTION, text_string(&tables));
}

static void print_with_scratch(void *context) { with_scratch_arena(print_page, context); }

int main(void) {
  Error error;
  if (try_call(print_with_scratch, NULL, &error)) return 0;
  fprintf(stderr, "%s\n", error.message);
  return 1;
}
