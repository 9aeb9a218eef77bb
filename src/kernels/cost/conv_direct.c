// The cost model of the direct convolution. An SM's warps take the smooth maximum of the time to issue their
// instructions, to bring their loads through L1, and to wait for those loads.
#include "kernels/gemm/mainloop/conv_direct.h"

#include "kernels/cost/gemm.h"
#include "kernels/cost/model.h"

double conv_direct_cost(const GemmProblem *problem, const TileConfig *config) {
  const ConvDirectCosts *c = &cost_parameters(problem->gen)->conv_direct;
  DirectBlock block = direct_block(problem, config);
  int depth = config->conv_direct.depth, loaded = direct_loaded_channels(problem, config);
  // What one thread does.
  double sums = config->tile_m * config->tile_n, weights = (double)direct_group_channels(problem);
  double pieces = weights / depth, pixels = pieces, rows = pieces, unrolled_taps = depth, unrolled_pixels = 1;
  for (int axis = 0; axis < CONV_AXES; axis++) {
    const ConvAxis *along = &problem->step->gemm.image.axes[axis];
    int piece = block.piece[axis], rest = along->taps % piece;
    // The loop skips the pieces that lie in the padding.
    int whole = (int)MIN(along->taps / piece, ceil_div(dim_hint(along->size), (int64_t)piece * along->dilation) + 1);
    int of_piece = direct_inputs(along, block.outputs[axis], piece);
    int of_rest = rest ? direct_inputs(along, block.outputs[axis], rest) : 0;
    weights *= whole * piece + rest;
    pieces *= whole + (rest > 0);
    pixels *= whole * of_piece + of_rest;
    rows *= axis == CONV_X ? whole + (rest > 0) : whole * of_piece + of_rest;
    unrolled_taps *= piece + rest;
    unrolled_pixels *= of_piece + of_rest;
  }
  double code = c->code_ns * sums * unrolled_taps + c->load_code_ns * (unrolled_taps + unrolled_pixels);
  double issuing = c->fma_ns * (sums * weights + (dtype_is_half(problem->type) ? pixels * loaded : 0)) +
                   c->pixel_ns * pixels + c->weight_ns * weights + c->thread_ns +
                   c->epilogue_op_ns * sums * problem->step->body.exprs.count;
  // A warp's load takes as long as the longer of what its lanes receive and the range that they read.
  double spread = problem->step->gemm.image.channels.constant * config->tile_n / (double)problem->n.constant;
  double pixel_bytes = MAX(MAX(loaded, spread) * dtype_size(problem->type), 4);
  double loading = c->load_byte_ns * (pixels * pixel_bytes + weights * config->tile_n * 4);
  double waiting = c->piece_latency_ns * pieces + (block.is_fenced ? c->load_latency_ns * rows : 0);

  double warps =
      ceil((double)dim_hint(block.threads) / DIRECT_THREADS / problem->gen->target->sm_count); // of a scheduler
  return code +
         warps * overlapped(issuing, loading, (issuing * c->stall_share + waiting) / MIN(warps, block.occupancy));
}
