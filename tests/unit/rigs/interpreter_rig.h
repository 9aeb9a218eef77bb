// Builds a kernel with one input and one output buffer, and interprets it under several seeds.
#ifndef TERCEL_TESTS_INTERPRETER_RIG_H
#define TERCEL_TESTS_INTERPRETER_RIG_H

#include "../unit.h"
#include "device/interpreter/interpreter.h"
#include "kir/builder.h"
#include "target/nvidia.h"

enum { INPUT, OUTPUT, RIG_SEEDS = 6 };

typedef struct Rig {
  Arena *arena;
  Target target;
  KirBuilder *k;
  Val thread;
  Region regions[2];
  TensorView views[3];
  Dispatch dispatch;
} Rig;

static inline Rig *rig_create(Arena *arena, const char *target, int threads, int groups, int input_bytes,
                              int output_bytes) {
  Rig *rig = NEW(arena, Rig, 1);
  *rig = (Rig){.arena = arena, .target = target_named(target), .dispatch = {.grid = {groups, 1, 1}, .number = 1}};
  rig->k = kir_begin(arena, &rig->target, "sample", threads);
  rig->thread = k_thread(rig->k);
  rig->regions[INPUT] = (Region){.name = "the input", .data = NEW(arena, uint8_t, input_bytes), .bytes = input_bytes};
  rig->regions[OUTPUT] =
      (Region){.name = "the output", .data = NEW(arena, uint8_t, output_bytes), .bytes = output_bytes};
  LIST_PUSH(arena, &kir_kernel(rig->k)->buffers, (KirBuffer){.is_written = false});
  LIST_PUSH(arena, &kir_kernel(rig->k)->buffers, (KirBuffer){.is_written = true});
  return rig;
}

static inline KirAddress word_at(int buffer, Val index) { return (KirAddress){buffer, index, 4, 0}; }
static inline void store_word(Rig *rig, int buffer, Val index, Val word) {
  k_store(rig->k, word_at(buffer, index), 4, &word, 0);
}
static inline void if_thread_below(Rig *rig, int limit) { k_if(rig->k, k_with(rig->k, KIR_LT, rig->thread, limit)); }
static inline int32_t output_word(const Rig *rig, int index) { return ((int32_t *)rig->regions[OUTPUT].data)[index]; }

static inline void rig_dispatch(void *context) {
  Rig *rig = context;
  if (!rig->dispatch.routine) {
    KirKernel *kernel = kir_finish(rig->k);
    kir_verify(kernel, &rig->target);
    rig->dispatch.routine = routine_prepare(rig->arena, kernel, &rig->target);
  }
  Region *buffers[] = {&rig->regions[INPUT], &rig->regions[OUTPUT]};
  region_track(buffers[OUTPUT], NEW(rig->arena, GlobalWrite, region_cell_count(buffers[OUTPUT])));
  Dispatch dispatch = rig->dispatch;
  dispatch.buffers = buffers;
  dispatch.views = rig->views;
  interpret(&dispatch);
}

// Expects a report that holds `words` under every seed, or with NULL none. Returns whether the kernel ran.
static inline bool rig_expect(Rig *rig, const char *words) {
  for (rig->dispatch.seed = 0; rig->dispatch.seed < RIG_SEEDS; rig->dispatch.seed++) {
    Error error;
    if (try_call(rig_dispatch, rig, &error)) {
      if (words) fail(ERROR_INTERNAL, "expected a report of '%s'", words);
    } else if (!words || !strstr(error.message, words)) {
      fail(ERROR_INTERNAL, "expected '%s', but got: %s", words ? words : "no report", error.message);
    }
  }
  return !words;
}

#endif
