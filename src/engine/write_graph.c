// Writes the portable part: the model's own graph, with the data of its larger tensors moved to sections.
#include <math.h>
#include <string.h>

#include "base/text.h"
#include "engine/writer.h"
#include "onnx/read/relocate.h"

enum { LEAST_SECTION_BYTES = 256, LEAST_NARROWED_COUNT = 1024, PIECE_COUNT = CHECKSUM_BLOCK_BYTES };

typedef struct TensorUse {
  bool by_gemm, otherwise;
} TensorUse;

typedef struct GraphWriter {
  EngineWriter *writer;
  const ModelFile *file;
  GraphChoices choices;
  Arena *scratch;
  Table uses;      // by the address of the data
  Table locations; // likewise, with the size and the type: tensors that share their data go on doing so
  int64_t done, total;
} GraphWriter;

static TensorUse *use_of(GraphWriter *graph_writer, const OnnxTensor *tensor) {
  TensorUse *use = table_get(&graph_writer->uses, &tensor->data.data, sizeof(void *));
  if (use) return use;
  use = NEW(graph_writer->scratch, TensorUse, 1);
  table_put(graph_writer->scratch, &graph_writer->uses, &tensor->data.data, sizeof(void *), use);
  return use;
}

// A half precision rounds these operands in any case, or the values that are taken from them.
static bool is_product_operand(const OnnxNode *node, int input) {
  static const struct {
    const char *op;
    int first, last;
  } OPERANDS[] = {{"MatMul", 0, 1}, {"Gemm", 0, 1}, {"Conv", 1, 1}, {"ConvTranspose", 1, 1}, {"Gather", 0, 0}};
  for (int i = 0; !*node->domain && i < COUNT_OF(OPERANDS); i++)
    if (!strcmp(node->op, OPERANDS[i].op)) return input >= OPERANDS[i].first && input <= OPERANDS[i].last;
  return false;
}

static void note_use(GraphWriter *graph_writer, int value, bool by_gemm) {
  const OnnxTensor *tensor = value < 0 ? NULL : graph_writer->file->model->values.items[value].initializer;
  if (!tensor) return;
  TensorUse *use = use_of(graph_writer, tensor);
  *(by_gemm ? &use->by_gemm : &use->otherwise) = true;
}

static void survey_uses(GraphWriter *graph_writer, const OnnxGraph *graph) {
  for (const OnnxNode *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
    for (int i = 0; i < node->input_count; i++) note_use(graph_writer, node->inputs[i], is_product_operand(node, i));
    for (int i = 0; i < node->attribute_count; i++)
      if (node->attributes[i].graph) survey_uses(graph_writer, node->attributes[i].graph);
  }
}

static void check_range(void *fits, size_t offset, Bytes block) {
  (void)offset;
  bool all_fit = *(bool *)fits;
  for (size_t i = 0; i < block.size; i += sizeof(float)) {
    float value;
    memcpy(&value, block.data + i, sizeof value);
    all_fit &= fabsf(value) <= 65504;
  }
  *(bool *)fits = all_fit;
}

static bool fits_float16(const OnnxTensor *tensor) {
  bool fits = true;
  lazy_file_visit(tensor->file, tensor->data, check_range, &fits);
  return fits;
}

static DType choose_narrowing(GraphWriter *graph_writer, const OnnxTensor *tensor) {
  DType type = graph_writer->choices.narrow_to;
  const TensorUse *use = use_of(graph_writer, tensor);
  bool suits = tensor->type == DT_F32 && tensor->rank > 1 && tensor->count >= LEAST_NARROWED_COUNT;
  if (tensor->narrowed_to || !type || !suits || !use->by_gemm || use->otherwise) return tensor->narrowed_to;
  return type == DT_BF16 || fits_float16(tensor) ? type : DT_NONE;
}

typedef struct TensorWriting {
  GraphWriter *graph_writer;
  const OnnxTensor *tensor;
  DType stored;
} TensorWriting;

static void write_data(Arena *scratch, void *context) {
  const TensorWriting *writing = context;
  GraphWriter *graph_writer = writing->graph_writer;
  const OnnxTensor *tensor = writing->tensor;
  size_t piece_bytes = PIECE_COUNT * sizeof(float);
  bool narrows = writing->stored != tensor->narrowed_to;
  uint16_t *halves = NEW(scratch, uint16_t, narrows ? MIN(tensor->count, PIECE_COUNT) : 0);
  uint8_t *buffer = NEW(scratch, uint8_t, tensor->file ? MIN(tensor->data.size, piece_bytes) : 0);
  for (size_t at = 0; at < tensor->data.size; at += piece_bytes) {
    Bytes piece = lazy_file_read(tensor->file, bytes_piece(tensor->data, at, piece_bytes), buffer);
    progress_report(graph_writer->writer->progress, "writing", MIN(graph_writer->done, graph_writer->total),
                    graph_writer->total);
    if (narrows) halves_from_floats(writing->stored, halves, piece.data, piece.size / sizeof(float));
    writer_append(graph_writer->writer, narrows ? (Bytes){(const uint8_t *)halves, piece.size / 2} : piece);
    graph_writer->done += (int64_t)piece.size;
  }
}

static const char *place_tensor(void *context, const OnnxTensor *tensor, bool is_weight) {
  GraphWriter *graph_writer = context;
  if (tensor->is_missing) return "";
  if (!tensor->narrowed_to && tensor->data.size < LEAST_SECTION_BYTES) return NULL;
  uint64_t key[] = {(uintptr_t)tensor->data.data, tensor->data.size, tensor->type, is_weight};
  char *location = table_get(&graph_writer->locations, key, sizeof key);
  if (location) return location;
  location = arena_printf(graph_writer->scratch, "%zu", graph_writer->locations.count);
  table_put(graph_writer->scratch, &graph_writer->locations, key, sizeof key, location);
  TensorWriting writing = {graph_writer, tensor,
                           is_weight ? choose_narrowing(graph_writer, tensor) : tensor->narrowed_to};
  writer_begin(graph_writer->writer, SECTION_TENSOR, section_key(location), writing.stored);
  with_scratch_arena(write_data, &writing);
  return location;
}

static void write_graph(Arena *scratch, void *context) {
  GraphWriter *graph_writer = context;
  const OnnxModel *model = graph_writer->file->model;
  graph_writer->scratch = scratch;
  survey_uses(graph_writer, model->graph);
  for (int i = 0; i < model->values.count; i++)
    if (model->values.items[i].initializer)
      graph_writer->total += (int64_t)model->values.items[i].initializer->data.size;
  Bytes graph = onnx_relocate(scratch, &graph_writer->file->onnx, model, graph_writer->choices.is_weightless,
                              place_tensor, graph_writer);
  writer_add(graph_writer->writer, SECTION_GRAPH, section_key(""), graph);
}

void writer_add_graph(EngineWriter *writer, const ModelFile *file, GraphChoices choices) {
  if (!file->onnx.is_unchecked) writer_add_text(writer, SECTION_OPTION, OPTION_CHECKED, "");
  with_scratch_arena(write_graph, &(GraphWriter){.writer = writer, .file = file, .choices = choices});
}
