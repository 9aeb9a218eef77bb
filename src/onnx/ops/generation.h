// The operators that a generator puts around a decoder, so that one run is a whole step from token to token.
//
// They share three inputs:
//
//   history  int32 [slots, positions]   the tokens of each sequence, which stay on the device
//   rows     int32 [batch, columns]     what the step does in each row of the batch: see StepColumn
//   extent   [keys] or [keys, tokens]   only its shape counts: the width of the mask, and the new tokens of a row,
//                                       which is 1 if that axis is left out
#ifndef TERCEL_ONNX_OPS_GENERATION_H
#define TERCEL_ONNX_OPS_GENERATION_H

typedef enum StepColumn {
  STEP_SLOT,   // the sequence's row in the history
  STEP_PAST,   // how many of its tokens the caches hold
  STEP_TARGET, // where in its history the sampled token goes
  GREEDY_STEP_COLUMNS,
  // A greedy step leaves out the rest. These five are the bits of a float32.
  STEP_INVERSE_TEMPERATURE = GREEDY_STEP_COLUMNS, // 0 takes the most likely token
  STEP_TOP_K,
  STEP_TOP_P,
  STEP_MIN_P,
  STEP_REPETITION_PENALTY,
  STEP_RANDOM_KEY, // two columns
  STEP_COLUMNS = STEP_RANDOM_KEY + 2,
} StepColumn;

// What a StepInput node makes for the decoder.
typedef enum StepInputRole {
  STEP_INPUT_IDS,
  STEP_ATTENTION_MASK,
  STEP_POSITION_IDS,
  STEP_HAS_PAST,
  STEP_LOGITS_TO_KEEP,
} StepInputRole;

// The outputs of a SequenceLengths node, which are int32.
enum {
  LENGTHS_LAST_KEYS, // [batch]: the position of each sequence's last token
  LENGTHS_TOTAL,     // the width of the mask
  LENGTHS_BOUNDS,    // [batch + 1]: where each sequence's new tokens start, if they lie end to end
  LENGTHS_PAST,      // [batch]
  LENGTHS_LAST_ROWS, // [batch]: where each one's last token then is
  LENGTHS_COUNT,
};

#endif
