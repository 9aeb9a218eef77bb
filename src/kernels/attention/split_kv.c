#include "kernels/attention/split_kv.h"

#include <math.h>

enum { MOST_PARTS = 16, PART_KEYS = 256, TYPICAL_LONG_CACHE = 2048, GROUPS_A_UNIT = 3, MOST_MERGED_RUNS = 48 };

int64_t attention_tile_count(const Scores *s, int block_queries) {
  const Axis *axes = s->step->body.axes;
  return dim_hint(axes[0].extent) * dim_hint(axes[1].extent) * ceil_div(dim_hint(axes[2].extent), block_queries);
}

bool attention_keys_grow(const Scores *s) {
  return s->gen->plan->sizes_change_each_run && dim_hint(s->step->body.axes[2].extent) <= 16 &&
         !dim_is_const(s->step->attention.keys);
}

static int choose_parts(const Teams *teams) {
  const Scores *s = teams->scores;
  int64_t keys = MAX(dim_hint(s->step->attention.keys), attention_keys_grow(s) ? TYPICAL_LONG_CACHE : 0);
  int groups = GROUPS_A_UNIT * (target_lacks_coopmat(s->gen->target, s->type) ? 2 : 1); // those run for longer
  int64_t spare = (int64_t)groups * s->gen->target->sm_count / attention_tile_count(s, s->block_queries);
  int64_t most = MIN(MIN(spare, keys / PART_KEYS), MIN(MOST_PARTS, MOST_MERGED_RUNS / (teams_turns(teams) + 1)));
  return keys > LONG_KEYS ? (int)MAX(most, 1) : 1;
}

static int row_words(const Teams *teams) { return teams->scores->width + TEAM_RUN; }

Teams teams_create(Scores *s) {
  KirBuilder *k = s->k;
  Teams teams = {.scores = s, .size = kir_kernel(k)->threads / s->block_queries};
  teams.query = k_over(k, k_thread(k), teams.size);
  teams.member = k_modulo(k, k_thread(k), teams.size);
  teams.parts = choose_parts(&teams);
  s->corner = scores_query_point(s, teams.query);
  if (teams.parts == 1) return teams;
  s->gen->launch.grid[1] = dim_const(teams.parts);
  gen_reserve_split_reduction(s->gen, s->gen->launch.grid[0],
                              (int64_t)teams.parts * s->block_queries * row_words(&teams) * 4);
  return teams;
}

Val teams_run(const Teams *teams, int turn) {
  return k_plus(teams->scores->k, teams->member, (int64_t)turn * teams->size);
}

Val teams_has_run(const Teams *teams, int turn) {
  const Scores *s = teams->scores;
  return gen_below(s->gen, teams_run(teams, turn), dim_const(s->width / TEAM_RUN), teams->size);
}

void teams_finish(const Teams *teams, const Share *share) {
  const Scores *s = teams->scores;
  const Body *body = &s->step->body;
  Evaluator *epilogue = evaluator_create(s->gen, body, TEAM_RUN);
  Val inverse = scores_inverse(s, share->total);
  for (int turn = 0; turn < teams_turns(teams); turn++) {
    Point point = s->corner;
    point.at[3] = teams_run(teams, turn);
    point.inside[3] = teams_has_run(teams, turn);
    for (int i = 0; i < TEAM_RUN; i++) point.result.at[i] = k_mul(s->k, share->values[turn * TEAM_RUN + i], inverse);
    for (int i = 0; i < body->stores.count; i++) evaluator_store(epilogue, &point, &body->stores.items[i], 0);
  }
}

// Scratch memory holds [tile, part, query, column].
static KirAddress place_in_part(const Teams *teams, Val part, Val query, Val column) {
  const Scores *s = teams->scores;
  KirBuilder *k = s->k;
  Val block = k_add(k, k_times(k, k_group(k, 0), teams->parts), part);
  Val row = k_add(k, k_times(k, block, s->block_queries), query);
  return gen_launch_word(s->gen, LAUNCH_SCRATCH, k_add(k, k_times(k, row, row_words(teams)), column));
}

KirAddress teams_part_place(const Teams *teams, Val query, Val column) {
  return place_in_part(teams, k_group(teams->scores->k, 1), query, column);
}

static Val run_column(const Teams *teams, int turn) {
  return k_times(teams->scores->k, teams_run(teams, turn), TEAM_RUN);
}

void teams_leave_part(const Teams *teams, const Share *share) {
  KirBuilder *k = teams->scores->k;
  for (int turn = 0; turn < teams_turns(teams); turn++) {
    KirAddress to = teams_part_place(teams, teams->query, run_column(teams, turn));
    elements_store(k, DT_F32, to, TEAM_RUN, share->values + (ptrdiff_t)turn * TEAM_RUN, teams_has_run(teams, turn));
  }
  KirAddress to = teams_part_place(teams, teams->query, k_int(k, teams->scores->width));
  elements_store(k, DT_F32, to, 2, (Val[]){share->maximum, share->total}, k_with(k, KIR_EQ, teams->member, 0));
}

static Share sum_of_parts(const Teams *teams) {
  const Scores *s = teams->scores;
  KirBuilder *k = s->k;
  int turns = teams_turns(teams);
  Val statistics[MOST_PARTS], runs[MOST_MERGED_RUNS];
  Share all = {.maximum = k_real(k, KIR_F32, -INFINITY), .total = k_real(k, KIR_F32, 0)};
  for (int i = 0; i < turns * TEAM_RUN; i++) all.values[i] = all.total;
  for (int part = 0; part < teams->parts; part++) {
    statistics[part] = k_load_coherent(k, place_in_part(teams, k_int(k, part), teams->query, k_int(k, s->width)), 8, 0);
    all.maximum = k_binary(k, KIR_MAX, all.maximum, element_unpack(k, DT_F32, statistics[part], 0));
  }
  for (int i = 0; i < teams->parts * turns; i++) {
    KirAddress from = place_in_part(teams, k_int(k, i / turns), teams->query, run_column(teams, i % turns));
    runs[i] = k_load_coherent(k, from, VECTOR_BYTES, teams_has_run(teams, i % turns));
  }
  for (int part = 0; part < teams->parts; part++) {
    Val factor = scores_weight(s, element_unpack(k, DT_F32, statistics[part], 0), all.maximum);
    all.total = k_fma(k, element_unpack(k, DT_F32, statistics[part], 1), factor, all.total);
    for (int i = 0; i < turns * TEAM_RUN; i++) {
      Val value = element_unpack(k, DT_F32, runs[part * turns + i / TEAM_RUN], i % TEAM_RUN);
      all.values[i] = k_fma(k, value, factor, all.values[i]);
    }
  }
  return all;
}

void teams_merge_parts(const Teams *teams) {
  KirBuilder *k = teams->scores->k;
  k_if(k, gen_arrives_last(teams->scores->gen, k_group(k, 0), teams->parts));
  Share all = sum_of_parts(teams);
  teams_finish(teams, &all);
  k_end(k);
}
