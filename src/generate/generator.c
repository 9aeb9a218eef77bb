// The scheduler: gives requests slots, chooses between prefill and decoding, and reads tokens back.
#include "generate/generator.h"

#include <string.h>

// A display driver ends a job that runs for about two seconds, so only CUDA takes long chunks.
enum { PREFILL_CHUNK = 512, CUDA_PREFILL_CHUNK = 2048 };
// A shorter common prefix is not worth a gap in the batch.
enum { WORTHWHILE_PREFIX = 16 };
// Short prompts share a step of 16 or 4 rows. Every other size would be one more variant to compile.
enum { LARGE_GROUP = 16, SMALL_GROUP = 4, SHORT_PROMPT = 256 };
// A pass over the weights takes at least as long as the products of so many tokens.
enum { GPU_PASS_TOKENS = 64, CPU_PASS_TOKENS = 4 };

static int slot_count(const Generator *generator) { return generator->runner.capacity.slots; }

static void end_request(Generator *generator, Request **place) {
  Request *request = *place;
  *place = request->next;
  if (generator->waiting_end == &request->next) generator->waiting_end = place;
  generator->request_count--;
  arena_destroy(request->arena);
}

static void end_all_requests(void *context) {
  Generator *generator = context;
  while (generator->waiting) end_request(generator, &generator->waiting);
  for (SequenceSlot *slot = generator->slots; slot < generator->slots + slot_count(generator); slot++) {
    if (slot->request) end_request(generator, &slot->request);
    *slot = (SequenceSlot){.tokens = slot->tokens};
  }
  generator->flight_count = 0;
}

Generator *generator_open(Arena *arena, const char *path, const tercel_options *options) {
  Generator *generator = NEW(arena, Generator, 1);
  generator->arena = arena;
  generator->waiting_end = &generator->waiting;
  runner_open(arena, &generator->runner, path, options);
  generator->prefill_chunk = options->generator.prefill_chunk;
  if (!generator->prefill_chunk)
    generator->prefill_chunk =
        strcmp(generator->runner.session->device->provider, "cuda") ? PREFILL_CHUNK : CUDA_PREFILL_CHUNK;
  int slots = slot_count(generator);
  generator->slots = NEW(arena, SequenceSlot, slots);
  for (int i = 0; i < slots; i++)
    generator->slots[i].tokens = NEW(arena, int32_t, generator->runner.capacity.context_length);
  for (int i = 0; i < COUNT_OF(generator->flights); i++) {
    generator->flights[i].rows = NEW(arena, int32_t, slots * STEP_COLUMNS);
    generator->flights[i].tokens = NEW(arena, int32_t, slots);
  }
  generator->made = NEW(arena, tercel_token, slots);
  arena_defer(arena, end_all_requests, generator);
  return generator;
}

int64_t generator_submit(Generator *generator, const tercel_request *given) {
  const StepRunner *runner = &generator->runner;
  Request *request = request_create(given, runner->capacity.context_length, runner->decoder.vocabulary);
  request->id = ++generator->last_id;
  *generator->waiting_end = request;
  generator->waiting_end = &request->next;
  generator->request_count++;
  return request->id;
}

void generator_cancel(Generator *generator, int64_t id) {
  Request **place = &generator->waiting;
  while (*place && (*place)->id != id) place = &(*place)->next;
  for (int i = 0; !*place && i < slot_count(generator); i++)
    if (generator->slots[i].request && generator->slots[i].request->id == id) place = &generator->slots[i].request;
  if (*place) end_request(generator, place);
}

static bool is_long(const Generator *generator, int64_t length) {
  return generator->runner.decoder.short_context && length > generator->runner.decoder.short_context;
}

// The prompt's last token always runs, since its logits are needed. Recurrent state serves whole or not at all.
static int64_t reusable_prefix(const Generator *generator, const SequenceSlot *slot, const Request *request) {
  if (slot->is_long != is_long(generator, request->prompt_length)) return 0;
  int64_t length = 0, most = MIN(slot->cached, request->prompt_length - 1);
  while (length < most && slot->tokens[length] == request->given.prompt[length]) length++;
  return generator->runner.decoder.has_state && length < slot->cached ? 0 : length;
}

// Low slots come first, which keeps the batch small. Returns -1 if all are busy.
static int choose_slot(const Generator *generator, Request *request) {
  int best = -1;
  for (int i = 0; i < slot_count(generator); i++) {
    const SequenceSlot *slot = &generator->slots[i];
    if (slot->request || slot->in_flight) continue;
    int64_t prefix = reusable_prefix(generator, slot, request);
    if (best >= 0 && prefix < request->reused + WORTHWHILE_PREFIX) continue;
    best = i;
    request->reused = prefix;
  }
  return best;
}

static void admit_waiting(Generator *generator) {
  for (int index; generator->waiting && (index = choose_slot(generator, generator->waiting)) >= 0;) {
    SequenceSlot *slot = &generator->slots[index];
    Request *request = slot->request = generator->waiting;
    generator->waiting = request->next;
    if (!request->next) generator->waiting_end = &generator->waiting;
    request->next = NULL;
    slot->known = request->prompt_length;
    slot->cached = request->reused;
    slot->is_long = is_long(generator, slot->known);
    memcpy(slot->tokens, request->given.prompt, (size_t)slot->known * sizeof *slot->tokens);
    runner_write_history(&generator->runner, index, slot->tokens, slot->known);
    if (!slot->cached) runner_clear_state(&generator->runner, index);
  }
}

// The tokens that the slot must run before it can sample; 0 if it has nothing more to sample.
static int64_t pending_tokens(const SequenceSlot *slot) {
  return slot->request && slot->known < slot->request->end ? slot->known - slot->cached : 0;
}

// A sequence that outgrows the short context is prefilled again, as its keys were rotated with the other tables.
static void restart_outgrown(Generator *generator) {
  for (int i = 0; i < slot_count(generator); i++) {
    SequenceSlot *slot = &generator->slots[i];
    if (!pending_tokens(slot) || slot->is_long || !is_long(generator, slot->known)) continue;
    slot->is_long = true;
    slot->cached = 0;
    runner_clear_state(&generator->runner, i);
  }
}

static bool can_share_a_step(const Generator *generator) {
  bool has_kind[2] = {false, false};
  for (const SequenceSlot *slot = generator->slots; slot < generator->slots + slot_count(generator); slot++)
    has_kind[slot->is_long] |= pending_tokens(slot) > 0;
  return generator->runner.capacity.can_batch && !(has_kind[false] && has_kind[true]);
}

static bool is_group(const StepBatch *batch) { return batch->row_count > 1 && batch->token_count > 1; }

// The tokens that the step adds to the slot's caches. The rows of a group are padded at their ends, so none of them
// samples: each leaves its last token to a decoding step.
static int64_t tokens_taken(const SequenceSlot *slot, const StepBatch *batch) {
  int64_t pending = pending_tokens(slot);
  if (is_group(batch)) return MIN(MAX(pending - 1, 0), batch->token_count);
  return batch->row_count == 1 || pending == 1 ? batch->token_count : 0;
}

// Widens the prefill of a short prompt to the slots around it, if the passes that this saves are worth the padding.
static bool widen_prefill(const Generator *generator, StepBatch *batch, int rows) {
  const StepRunner *runner = &generator->runner;
  const Decoder *decoder = &runner->decoder;
  if (!runner->capacity.can_batch || decoder->pads_left || decoder->has_state || decoder->short_context) return false;
  int64_t most = MIN(SHORT_PROMPT, generator->prefill_chunk / rows), gain = 0;
  if (rows > slot_count(generator) || pending_tokens(&generator->slots[batch->first_slot]) - 1 > most) return false;
  StepBatch group = *batch;
  group.first_slot = MIN(batch->first_slot, slot_count(generator) - rows);
  group.row_count = rows;
  group.token_count = 0;
  const SequenceSlot *slots = generator->slots + group.first_slot;
  int pass = session_is_on_host(runner->session) ? CPU_PASS_TOKENS : GPU_PASS_TOKENS;
  for (int i = 0; i < rows; i++) {
    int64_t tokens = pending_tokens(&slots[i]) - 1;
    if (tokens < 1 || tokens > most) continue;
    group.token_count = MAX(group.token_count, tokens);
    gain += pass;
  }
  for (int i = 0; i < rows; i++) {
    if (pending_tokens(&slots[i]) && slots[i].cached + group.token_count > runner->capacity.context_length)
      return false;
    gain -= group.token_count - tokens_taken(&slots[i], &group);
  }
  // The group takes a pass of its own, and so may the last tokens.
  if (!is_group(&group) || gain <= 2 * pass) return false;
  *batch = group;
  return true;
}

static bool plan_prefill(Generator *generator, StepBatch *batch) {
  const SequenceSlot *oldest = NULL;
  for (const SequenceSlot *slot = generator->slots; slot < generator->slots + slot_count(generator); slot++)
    if (pending_tokens(slot) > 1 && (!oldest || slot->request->id < oldest->request->id)) oldest = slot;
  if (!oldest) return false;
  batch->first_slot = (int)(oldest - generator->slots);
  batch->row_count = 1;
  batch->is_long = oldest->is_long;
  batch->token_count = MIN(pending_tokens(oldest), generator->prefill_chunk);
  if (!widen_prefill(generator, batch, LARGE_GROUP)) widen_prefill(generator, batch, SMALL_GROUP);
  generator->prefilled += batch->row_count * batch->token_count;
  return true;
}

// A batch spans all slots that decode, rounded up to a power of two so that few sizes are compiled.
static bool plan_decode(Generator *generator, StepBatch *batch) {
  int slots = slot_count(generator), first = slots, last = -1;
  bool can_share = can_share_a_step(generator);
  for (int turn = 1; turn <= slots && (last < 0 || can_share); turn++) {
    int index = (generator->last_decoded + turn) % slots;
    if (pending_tokens(&generator->slots[index]) != 1) continue;
    first = MIN(first, index);
    last = MAX(last, index);
  }
  if (last < 0) return false;
  int rows = 1;
  while (rows <= last - first) rows *= 2;
  batch->row_count = MIN(rows, slots);
  batch->first_slot = MIN(first, slots - batch->row_count);
  batch->token_count = 1;
  batch->is_long = generator->slots[last].is_long;
  generator->last_decoded = last;
  generator->prefilled = 0;
  return true;
}

// Decoding gets a step after each chunk's worth of prefill. It must wait where its idle rows would disturb the
// recurrent state of a prompt that is half done.
static bool plan_step(Generator *generator, StepBatch *batch) {
  bool decodes_first = generator->prefilled >= generator->prefill_chunk && !generator->runner.decoder.has_state;
  return (decodes_first && plan_decode(generator, batch)) || plan_prefill(generator, batch) ||
         plan_decode(generator, batch);
}

static bool samples(const SequenceSlot *slot, const StepBatch *batch) {
  return !is_group(batch) && pending_tokens(slot) == batch->token_count;
}

// A row that only fills the batch writes behind what its slot holds. One that nobody uses gives up what would make it
// the longest row, and its recurrent state.
static void write_rows(Generator *generator, StepBatch *batch) {
  SequenceSlot *slots = generator->slots + batch->first_slot;
  int64_t longest = 0;
  batch->column_count = GREEDY_STEP_COLUMNS;
  for (int i = 0; i < batch->row_count; i++) {
    if (pending_tokens(&slots[i])) longest = MAX(longest, slots[i].cached);
    if (samples(&slots[i], batch) && !request_is_greedy(slots[i].request)) batch->column_count = STEP_COLUMNS;
  }
  for (int i = 0; i < batch->row_count; i++) {
    SequenceSlot *slot = &slots[i];
    int32_t *row = batch->rows + (size_t)i * (size_t)batch->column_count;
    bool is_sampled = samples(slot, batch);
    if (!pending_tokens(slot)) slot->cached = generator->runner.decoder.has_state ? 0 : MIN(slot->cached, longest);
    row[STEP_SLOT] = batch->first_slot + i;
    row[STEP_PAST] = (int32_t)slot->cached;
    row[STEP_TARGET] = is_sampled ? (int32_t)slot->known : runner_spare_position(&generator->runner);
    if (batch->column_count == STEP_COLUMNS)
      request_write_sampling(is_sampled ? slot->request : NULL, slot->known, row);
    slot->cached += tokens_taken(slot, batch);
    slot->known += is_sampled;
    slot->in_flight += is_sampled;
  }
}

// Returns false if there is nothing to run.
static bool launch_step(Generator *generator) {
  StepBatch *batch = &generator->flights[(generator->oldest_flight + generator->flight_count) % 2];
  admit_waiting(generator);
  restart_outgrown(generator);
  if (!plan_step(generator, batch)) return false;
  write_rows(generator, batch);
  runner_launch(&generator->runner, batch);
  generator->flight_count++;
  return true;
}

static void deliver_token(Generator *generator, SequenceSlot *slot, int64_t position) {
  const Request *request = slot->request;
  int32_t token = slot->tokens[position];
  tercel_finish finish = request_stops_at(request, token) ? TERCEL_FINISH_STOP
                         : position + 1 == request->end   ? TERCEL_FINISH_LENGTH
                                                          : TERCEL_FINISH_NONE;
  generator->made[generator->made_count++] = (tercel_token){request->id, token, finish, request->reused};
  if (finish) end_request(generator, &slot->request);
}

static void read_back_oldest(Generator *generator) {
  const StepBatch *batch = &generator->flights[generator->oldest_flight];
  generator->oldest_flight ^= 1;
  generator->flight_count--;
  for (int i = 0; i < batch->row_count; i++) {
    SequenceSlot *slot = &generator->slots[batch->first_slot + i];
    int32_t position = batch->rows[i * batch->column_count + STEP_TARGET];
    if (position == runner_spare_position(&generator->runner)) continue;
    slot->in_flight--;
    slot->tokens[position] = batch->tokens[i];
    if (slot->request) deliver_token(generator, slot, position);
  }
}

// A GPU is left with the next step, which runs while the caller handles this one's tokens. The CPU would gain nothing,
// and would waste a step after a stop token.
static void advance(void *context) {
  Generator *generator = context;
  StepRunner *runner = &generator->runner;
  if (!generator->flight_count && !launch_step(generator)) return;
  if (!runner_overlaps_steps(runner) || !launch_step(generator)) runner_wait(runner);
  read_back_oldest(generator);
  if (!generator->flight_count && !session_is_on_host(runner->session)) launch_step(generator);
}

void generator_step(Generator *generator) {
  session_require_own(generator->runner.session);
  generator->made_count = 0;
  Error error;
  if (try_call(advance, generator, &error)) return;
  runner_recover(&generator->runner);
  end_all_requests(generator);
  generator->made_count = 0;
  rethrow(&error);
}
