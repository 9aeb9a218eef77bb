// The parameters of the cost models that rank tile configurations (src/kernels/cost).
//
// Each is positive, and describes one SM. A name that ends in _ns is a time in nanoseconds. They are fitted together,
// so one may absorb effects that its model lacks: they are not measurements of the hardware. tools/refit_costs.py
// fits them, and takes their names from this file, so keep to one `double` on each line.
#ifndef TERCEL_TARGET_COST_PARAMETERS_H
#define TERCEL_TARGET_COST_PARAMETERS_H

// GEMM and implicit-GEMM convolution on mma.sync, wgmma or FMA (kernels/cost/gemm.c). Main-loop times are for one
// k-tile.
typedef struct GemmCosts {
  // Loads from L2 into shared memory.
  double tma_bytes_per_ns;     // into one SM by TMA, while most others are idle
  double l2_bytes_per_ns;      // into one SM while all of them load; also the most that cp.async reaches
  double split_k_bytes_per_ns; // the same in clusters along K, whose neighbouring SMs share no requests
  double load_latency_ns;      // from issuing a stage's loads to their arrival
  double im2col_factor;        // what a byte of a convolution's A costs, relative to a dense A
  double tma_zero_fill_factor; // the same where TMA fills the end of a k-tile with zeros
  double multicast_factor;     // the same for a byte of B that is multicast
  double pdl_prefetch_share;   // of the first stages' B, which arrives while the previous kernel still runs
  // Multiplication.
  double wgmma_cycle_ns;    // one cycle of a wgmma; a 64 x N x 16 one takes N / 2 of them
  double wgmma_floor_ns;    // the least that a k-tile takes
  double lone_tap_ns;       // the extra of a halo's k-tile that has only one tap
  double halo_turn_ns;      // between two tiles of a halo that one warpgroup takes
  double wgmma_read_share;  // of the cycles that reading A takes, which the tensor cores do not hide
  double mma_element_ns;    // mma.sync, for each element of the tile
  double mma_shared_row_ns; // for each row of a k-tile that is written to or read from shared memory
  double tma_sync_stall_ns; // mma.sync fed by TMA: the latency in a k-tile, which other groups hide
  double fma_element_ns;    // as mma_element_ns and mma_shared_row_ns, without tensor cores
  double fma_shared_row_ns;
  double fma_lone_warp_stall;    // the slowdown of a warp scheduler that has one warp
  double split_mma_element_ns;   // float32 in split passes: for each pass of mma.sync and each element of the tile
  double split_register_row_ns;  // for each row of a k-tile that a warp of that loop splits
  double split_k_tile_ns;        // the latency of an iteration of its wgmma loop
  double split_b_column_ns;      // for each column of B that the spare warps split
  double split_block_ns;         // what a warpgroup spends on a block of 64 rows beside its wgmma
  double split_start_ns;         // before the first stage is split
  double halves_block_ns;        // with split weights on wgmma: splitting 64 rows of a k-tile in registers
  double halves_single_ns;       // more where k-tiles are not taken in pairs
  double halves_lone_tap_ns;     // the extra of a k-tile that has only one tap
  double halves_tap_ns;          // what they cost for each tap of a halo, which is split already
  double halves_pixel_ns;        // for each pixel of a halo that the spare warps split
  double halves_column_ns;       // multiplying and adding a column of those rows
  double halves_fewest_columns;  // fewer take as long
  double halves_latency_ns;      // that the resident warpgroups share
  double halves_mma_element_ns;  // the same on mma.sync: for each element of the tile
  double halves_register_row_ns; // and for each row that a warp splits
  double dequant_column_ns;      // for each column of quantised B that a warp converts
  double barrier_ns;             // of an iteration of the mma.sync or FMA loop
  double load_issue_byte_ns;     // for each byte that a thread of that loop copies
  // The epilogue, and the reductions before it.
  double epilogue_op_ns;             // for each operation on each element of a thread
  double epilogue_store_ops;         // converting and storing an element, counted in such operations
  double epilogue_odd_store_ops;     // the same where N is odd, so that elements are stored one by one
  double sliced_k_ns;                // adding the warps' partial tiles in shared memory
  double sliced_k_element_ns;        // and for each element of each of them
  double cluster_split_k_ns;         // split-K through a cluster's distributed shared memory
  double cluster_split_k_element_ns; // and for each element that a group sends
  double cluster_split_k_group_ns;   // and for each group of the cluster
  double global_split_k_ns;          // split-K through global memory
  double global_split_k_element_ns;  // and for each element of each partial tile
  double stream_k_ns;                // the meeting of two groups in a tile of stream-K
  double stream_k_element_ns;        // and for each element of the tile
  double stream_k_load_factor;       // what loads cost in the k-tiles that it deals out
  // Launching and scheduling.
  double cold_start_ns;       // of a kernel too large to start beside the previous one under PDL
  double mma_start_ns;        // the set-up of the mma.sync or FMA loop, beyond that of wgmma
  double multicast_start_ns;  // launching clusters
  double group_start_ns;      // for each group of the first wave
  double wave_ns;             // filling the pipeline again in each later wave
  double cluster_sm_share;    // of the SMs that clusters of more than two groups can use
  double pdl_crowding;        // how often PDL puts two groups on one SM while another SM idles
  double pdl_imbalance_tiles; // the extra load on the busiest SM, where each has several tiles
} GemmCosts;

// GEMM and convolution on mma.sync, on cards with cp.async and without TMA (kernels/cost/mma_sync.c).
typedef struct MmaSyncCosts {
  // Throughput, for each instruction of a warp on one scheduler.
  double peak_mma_ns;         // an mma.sync at the peak rate of the tensor cores
  double mma_ns;              // issuing it
  double fragment_ns;         // an ldmatrix
  double copy_ns;             // a cp.async
  double window_row_ns;       // the address and mask of a row of a convolution's A
  double window_tap_ns;       // finding a warp's filter tap
  double halo_copy_ns;        // more for each cp.async of a halo
  double halo_narrow_copy_ns; // and more again where it takes only half of each line
  double dequant_column_ns;   // for each column of quantised B that a warp converts
  double split_row_ns;        // for each row of float32 A that a warp splits into halves
  double split_sum_ns;        // for each partial sum of a thread that is added to its total
  // Loads.
  double sm_bytes_per_ns;   // from L2 into one SM
  double l2_bytes_per_ns;   // the same while all of them load
  double halo_narrow_share; // what a byte costs more where a copy takes only a part of a line
  // What a warp waits where no other hides it.
  double iteration_ns;      // at the barrier
  double barrier_warp_ns;   // and for each warp there
  double step_ns;           // between two steps
  double plain_step_ns;     // and more, if fragments are not prefetched
  double split_wait_ns;     // for the scale and the parts of its first rows of float32
  double halo_step_share;   // of those two, for each tap of a halo
  double halo_column_ns;    // for each column of a filter that passes through slots
  double halo_patch_ns;     // and for the next patch
  double copy_stall_ns;     // at each cp.async
  double other_stall_share; // of the time for windows, halos and dequantising
  double load_latency_ns;   // from issuing a stage's copies to their arrival
  double queue_share;       // of a stage's load time, which adds to that
  double fill_ns;           // before the first iteration
  double fill_share;        // of the load time of the first stages, which adds to that
  double set_up_ns;         // finding the source of each of its copies
  // The epilogue, and the reductions before it.
  double epilogue_op_ns;       // for each operation on an element of a thread
  double epilogue_access_ns;   // for each element that it loads or stores
  double epilogue_vector_ns;   // and for each vector of them
  double epilogue_stall_share; // of those times, for which a lone warp waits
  double residual_ns;          // and for each element of a thread, if the epilogue loads activations
  double shared_line_ns;       // for each row of a tile that ends within a cache line
  double sliced_k_ns;          // adding the warps' partial tiles in shared memory
  double sliced_k_element_ns;  // and for each element of each of them
  double split_k_ns;           // split-K through global memory
  double split_k_element_ns;   // for each element that the last group adds
  double partial_element_ns;   // and for each that a group stores
  // Scheduling.
  double in_step_share; // how far the groups of later waves still run in step
  double idle_share;    // of the time for which other SMs idle, which the busiest gains
  double group_ns;      // starting a group
} MmaSyncCosts;

// wgmma with quantised weights that are converted in registers (kernels/cost/wgmma_quant.c). Main-loop times are for
// one k-tile of a block of 64 columns.
typedef struct WgmmaQuantCosts {
  double wgmma_row_ns;        // for each row of A
  double dequant_ns;          // converting the block
  double warpgroup_stall_ns;  // latency that the other warpgroups hide
  double block_stall_ns;      // latency that the tile's other blocks hide
  double tma_bytes_per_ns;    // into one SM
  double epilogue_element_ns; // for each element that a group finishes
  double split_k_element_ns;  // reducing an element of the tile within a cluster
  double wave_ns;             // these four mean the same as in GemmCosts
  double cluster_sm_share;
  double pdl_crowding;
  double pdl_imbalance_tiles;
} WgmmaQuantCosts;

// Direct convolution from an input tile with its halo (kernels/cost/conv_halo.c).
typedef struct ConvHaloCosts {
  double mma_ns;              // for each mma.sync
  double fragment_load_ns;    // for each ldmatrix
  double load_byte_ns;        // from L2 into shared memory
  double narrow_load_byte_ns; // the same where a stage takes only 32 bytes of each pixel
  double load_latency_ns;     // of one stage
  double tile_ns;             // the set-up and epilogue of a tile
  double launch_ns;           // once for the kernel
  double pdl_crowding;        // as in GemmCosts
} ConvHaloCosts;

// Direct convolution on FMA (kernels/cost/conv_direct.c). Times are for one warp on each scheduler.
typedef struct ConvDirectCosts {
  double fma_ns;           // issuing a product, or a conversion from half
  double pixel_ns;         // issuing the load of a pixel, with its mask
  double weight_ns;        // and of a weight
  double thread_ns;        // finding the thread's block
  double epilogue_op_ns;   // for each operation on each element of a thread
  double load_byte_ns;     // through L1, for each byte that a thread loads
  double piece_latency_ns; // waiting for the first loads of a piece of the window
  double load_latency_ns;  // and for each further load
  double stall_share;      // of the issuing time, for which a warp that is alone waits on its own results
  double code_ns;          // fetching the kernel's code, for each product in it
  double load_code_ns;     // and for each load
} ConvDirectCosts;

// GEMM on cooperative matrices that are loaded from shared memory (kernels/cost/coopmat.c).
typedef struct CoopmatKhrCosts {
  // Throughput, which the groups of an SM share.
  double fma_per_ns;               // of the tensor cores
  double shared_bytes_per_ns;      // read from shared memory
  double copy_bytes_per_ns;        // copied to it through registers, which takes the same path through L1
  double window_row_ns;            // the address and mask of a row of a convolution's A
  double split_row_ns;             // splitting a row of float32, for each part
  double l2_bytes_per_ns;          // loaded from L2
  double epilogue_ops_per_ns;      // operations on one element
  double epilogue_accesses_per_ns; // elements that the epilogue loads, or passes through shared memory
  // Latency, which the resident groups hide from each other.
  double load_issue_ns;         // for each 16-byte load of a thread
  double barrier_ns;            // of an iteration
  double load_latency_ns;       // each time that the loads in flight run out
  double epilogue_op_ns;        // for each operation on each element of a thread
  double epilogue_exchange_ops; // passing an element through shared memory, counted in such operations
  // The rest.
  double start_ns;
  double other_registers;         // of a thread, beside its accumulators and its loads in flight
  double partial_element_ns;      // storing a partial sum of split-K
  double loop_code_ns;            // fetching a thread's code for one matrix product
  double epilogue_code_ns;        // the same for one operation of the epilogue
  double split_k_ns;              // split-K through global memory
  double split_k_elements_per_ns; // of the partial tiles
} CoopmatKhrCosts;

// GEMM on workgroup-scope matrices that the driver loads and pipelines (kernels/cost/coopmat.c).
typedef struct CoopmatNv2Costs {
  double fma_per_ns;           // of the tensor cores
  double load_elements_per_ns; // of A and B
  double dequant_factor;       // the main loop's time with quantised B, relative to dense
  double epilogue_ops_per_ns;  // operations on one element
  double epilogue_store_ops;   // a store, counted in such operations
  double epilogue_load_ops;    // a load likewise
  double drain_ns;             // draining the driver's pipeline after each unrolled pass
  double clamp_factor;         // the time where tiles cross an edge of the problem, relative to where none does
} CoopmatNv2Costs;

// GEMM and halo convolution on Vulkan's matrices as fragments (kernels/cost/coopmat.c).
typedef struct FragmentLoopCosts {
  // Throughput, which the groups of an SM share.
  double fma_per_ns;               // of the tensor cores
  double shared_bytes_per_ns;      // read from shared memory
  double weight_bytes_per_ns;      // of B, loaded by each warp
  double copy_bytes_per_ns;        // of A, copied to shared memory
  double l2_bytes_per_ns;          // loaded from L2
  double epilogue_ops_per_ns;      // operations on one element
  double epilogue_accesses_per_ns; // elements that the epilogue loads or stores
  // Latency, which the resident groups hide from each other.
  double iteration_ns; // the wait for the loads and the barrier of a k-tile
  double patch_ns;     // the same for a patch
  double tap_ns;       // for each slab of each tap
  double stall_share;  // of the time of the MMAs of a warp, which it spends waiting
  double start_ns;     // filling the pipeline
  double code_ns;      // fetching a thread's code for one MMA, or for one operation of the epilogue
  double split_k_ns;
  double split_k_elements_per_ns;
  double epilogue_op_ns; // for each operation on each element of a thread
} FragmentLoopCosts;

// FlashAttention on mma.sync (kernels/cost/attention.c). Main-loop times are for one warp and one block of keys.
typedef struct AttentionCosts {
  double mma_ns;               // for each mma.sync
  double softmax_key_ns;       // for each key, in each query row of a thread
  double softmax_row_ns;       // the reductions and rescaling of each such row
  double optimistic_key_share; // of those two, in a block whose softmax is optimistic
  double optimistic_row_share;
  double pipelined_key_share;   // like the first of them, where P V runs beside that softmax
  double bias_key_ns;           // like softmax_key_ns, for a matrix of biases
  double staged_bias_key_ns;    // the same where it passes through shared memory
  double copy_ns;               // for each cp.async of a thread
  double shared_read_ns;        // for each 8 x 8 matrix that is read from shared memory
  double lone_group_factor;     // the slowdown where an SM has one group, whose warps all wait at the same barriers
  double small_groups_factor;   // and where it has several of one or two warps
  double large_groups_factor;   // or several with more warps than it has schedulers
  double stall_share;           // of a warp's time, which no other warp hides
  double pipelined_stall_share; // the same in a pipelined loop
  double load_latency_ns;       // of a key block
  double bytes_per_ns;          // that one SM loads
  double excess_share;          // of kernels, which take more registers than estimated
  double barrier_ns;            // of an iteration
  double causal_tail_share;     // of the longest group's iterations: the least that a causal kernel takes
  double wave_ns;               // loading Q and filling the pipeline
  double pipeline_ns;           // the last P V of a pipelined loop
  double output_element_ns;     // for each element that an SM's resident groups store
  double split_kv_ns;           // merging the groups' partial results through global memory
  double warp_merge_ns;         // merging a query row of a thread with those of other warps
} AttentionCosts;

typedef struct CostParameters {
  GemmCosts gemm;
  WgmmaQuantCosts wgmma_quant;
  ConvHaloCosts conv_halo;
  ConvDirectCosts conv_direct;
  CoopmatKhrCosts coopmat_khr;
  CoopmatKhrCosts khr_fragments;
  CoopmatKhrCosts khr_fp32;
  CoopmatNv2Costs coopmat_nv2;
  FragmentLoopCosts fragment_loop;
  AttentionCosts attention;
  MmaSyncCosts mma_sync;
} CostParameters;

#endif
