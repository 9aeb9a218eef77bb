// Runs the fused expressions and stores of a GEMM step on its accumulators.
#include "kernels/gemm/epilogue/epilogue.h"

Epilogue epilogue_create(const GemmProblem *problem, int max_width) {
  const Body *body = &problem->step->body;
  int columns = gemm_columns_per_point(problem->step), width = body_vector_width(body, MAX(max_width / columns, 1));
  return (Epilogue){problem, evaluator_create(problem->gen, body, width), width * columns};
}

Val epilogue_row_mask(const Epilogue *epilogue, Val row) {
  const GemmProblem *problem = epilogue->problem;
  return gen_below(problem->gen, row, problem->m, problem->config.tile_m);
}

Val epilogue_column_mask(const Epilogue *epilogue, Val column_vector) {
  const GemmProblem *problem = epilogue->problem;
  return gen_below(problem->gen, column_vector, evaluator_extent(epilogue->evaluator, 2),
                   problem->config.tile_n / epilogue->width);
}

void epilogue_preload(const Epilogue *epilogue, const Point *point, Preload which) {
  evaluator_preload(epilogue->evaluator, point, which);
}

void epilogue_run(const Epilogue *epilogue, Point point, const Val *values) {
  const Body *body = &epilogue->problem->step->body;
  int columns = gemm_columns_per_point(epilogue->problem->step);
  for (int i = 0; i < epilogue->width; i++)
    (i % columns ? &point.partners[i % columns - 1] : &point.result)->at[i / columns] = values[i];
  for (int i = 0; i < body->stores.count; i++) evaluator_store(epilogue->evaluator, &point, &body->stores.items[i], 0);
}

void add_partial_sums(const GemmProblem *problem, ValVector *total, int count, KirAddress address, int stride) {
  KirBuilder *k = problem->gen->k;
  int width = MIN(count, 4);
  for (int first = 0; first < count; first += width, address.displacement += stride) {
    Val words =
        address.buffer == KIR_SHARED ? k_load(k, address, 4 * width, 0) : k_load_coherent(k, address, 4 * width, 0);
    for (int i = 0; i < width; i++) {
      Val value = element_unpack(k, gemm_accumulator_type(problem), words, i), *sum = &total->at[first + i];
      *sum = *sum ? k_add(k, *sum, value) : value;
    }
  }
}
