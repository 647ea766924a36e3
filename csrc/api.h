// The whole C interface. lightning_sp24/backends/kernels.py fills these structs, so any change to
// them, to an enum or to the packed format must raise SP24_INTERFACE_VERSION here and in
// library.py.
//
// Every field is one 8-byte word, which leaves no padding to agree on. Strides count elements.
// Launches take no device memory and never synchronise, so they can be captured in a CUDA graph.
#pragma once

#include <stdint.h>

#define SP24_INTERFACE_VERSION 15
#define SP24_EXPORT extern "C" __attribute__((visibility("default")))

enum Sp24Dtype : int64_t { SP24_BF16, SP24_FP16, SP24_FP32, SP24_E4M3, SP24_E5M2 };

// As a GEMM's `sparse_dtype`, this is e4m3 whose `sparse_scale` has an entry for each row of S, or
// of a stack of them. `dense_scale` then has one for each row of D, and `out` is D S^T in 16 bits.
// D is e4m3, or has up to SP24_MOST_CAST_ROWS rows in the dtype of `out`, and a k that is a
// multiple of 8. The GEMM casts those itself, as SP24_CAST_ROWS does.
constexpr auto SP24_E4M3_BY_ROW = Sp24Dtype(16);
constexpr int SP24_MOST_CAST_ROWS = 2;  // with more, a cast of its own is faster

enum Sp24Rule : int64_t {
  SP24_GIVEN_MASK,
  SP24_OPTIMAL,
  SP24_ROWWISE_ABS,
  SP24_ROWWISE_SIGNED,
  SP24_GREEDY_ABS,
  SP24_GREEDY_SIGNED,
  SP24_CAUSAL,
};

enum Sp24Activation : int64_t {
  SP24_SILU,
  SP24_GELU,
  SP24_GELU_TANH,
  SP24_RELU,
  SP24_SQUARED_RELU
};

enum Sp24Kernel : int64_t {
  SP24_ANY_KERNEL = -1,        // chosen by device and shape
  SP24_STREAMING_KERNEL = -2,  // Hopper's for few tokens: a packed layer's D S^T only
  // For tests, SP24_STREAMING_KERNEL - 8 * tile - splits forces one of its configurations.
};

struct Sp24Queue {
  int64_t device;
  void* stream;
  int64_t reserved_sms;  // the GEMMs leave this many to other kernels
};

struct Sp24Matrix {
  void* data;
  int64_t row_stride, col_stride;
};

struct Sp24SparsifyArgs {
  Sp24Queue queue;
  int64_t rows, cols;
  Sp24Dtype source_dtype, packed_dtype;
  Sp24Rule rule;
  Sp24Matrix source;
  uint16_t* mask;              // read under SP24_GIVEN_MASK, written otherwise
  uint8_t *packed, *packed_t;  // either may be null
  void* masked;                // only without those, and may be null: the pruned matrix, contiguous
  const float* scale;          // may be null; FP8 values are divided by it
};

// The forms in which a [rows, cols] matrix enters the GEMMs. Any may be null. FP8 values are
// divided by `scale`, and FP8 lines are zero-padded to 16.
struct Sp24Forms {
  float* scale;
  uint8_t* cast;      // FP8, [rows, cols]
  uint8_t* cast_t;    // FP8, [cols, rows]
  uint8_t* top;       // packed, [rows, cols]: the two largest magnitudes of each four
  uint8_t* estimate;  // packed, [cols, rows]: unbiased
  float* column_sums;
  float* block_sums;  // their workspace, with one row for every 64 of the matrix
};

struct Sp24PrepareArgs {
  Sp24Queue queue;
  int64_t rows, cols;
  Sp24Dtype source_dtype, dtype;
  Sp24Matrix source;
  uint64_t* noise_key;  // raised by one for each estimate
  Sp24Forms forms;      // its scale is given
};

// The e4m3 forms of weight + scaling * B A, as in Sp24Forms, with A and B rounded to bf16. The
// three are contiguous and start on 16 bytes, and `cols` is a multiple of 8.
struct Sp24CastMergedArgs {
  Sp24Queue queue;
  int64_t rows, cols, rank;
  Sp24Dtype dtype;
  const void* weight;
  const float *a, *b;  // [rank, cols] and [rows, rank]
  const float* scaling;
  double factor;  // as in Sp24ScaleArgs, or 0 if `scale` is given
  float* scale;
  uint8_t *cast, *cast_t;
};

// out = source * scale * (M ? kept : pruned), in `out_dtype`. `out` may be `source`.
struct Sp24CopyArgs {
  Sp24Queue queue;
  int64_t rows, cols;
  Sp24Dtype source_dtype, out_dtype;
  Sp24Matrix source, out;
  const float* scale;    // may be null
  const uint16_t* mask;  // may be null
  double kept, pruned;
};

// The power of two at or below `factor` times the largest magnitude of contiguous values, or
// with a `factor` of 0 that magnitude itself.
struct Sp24ScaleArgs {
  Sp24Queue queue;
  int64_t count;
  Sp24Dtype dtype;
  const void* source;
  double factor;
  float* scale;
};

// Adds up `parts` contiguous arrays of `count` values, in order.
struct Sp24SumArgs {
  Sp24Queue queue;
  int64_t parts, count;
  const float* source;
  float* out;
};

// A contiguous matrix that starts on 16 bytes, and for FP8 its largest magnitude.
struct Sp24WithAmax {
  const void* data;
  const float* amax;
};

struct Sp24Result {
  void* plain;      // 16-bit and contiguous; may be null
  Sp24Forms forms;  // its scale, if not null, is written
};

// What forward did to the hidden values. If it took their `top`, backward prunes them alike.
enum Sp24Pruning : int64_t { SP24_NO_PRUNING, SP24_PRUNE, SP24_PRUNE_AND_MASK /* gradients */ };

// hidden = act(source) * factor, and with `grad` the gradients of `source` and of `factor`. A null
// `factor` stands for 1. The inputs are contiguous and start on 16 bytes, `cols` is a multiple of
// 8, and `source_grad.plain` may be `grad`. With scales, `hidden` is e4m3 and the gradients are
// e5m2. `hidden` has only the forms of its rows without `grad`, and those of its columns with it.
struct Sp24ActivateArgs {
  Sp24Queue queue;
  int64_t rows, cols;
  Sp24Dtype dtype;
  Sp24Activation activation;
  Sp24Pruning pruning;
  const void *source, *factor, *grad;
  const int32_t* used_rows;           // may be null: later rows do not count for the scales
  double hidden_factor, grad_factor;  // as in Sp24ScaleArgs
  uint64_t* noise_key;
  Sp24Result hidden, source_grad, factor_grad;
  // `source` has the factor in a further `cols` columns, a multiple of 64, and `source_grad` has
  // its gradient there. `factor` and `factor_grad` are not read.
  int64_t joined;
};

constexpr int SP24_WIDEST_NORM = 8192;

struct Sp24ColumnSums {
  float* total;    // may be null
  float* by_part;  // its workspace, of `most_parts` rows
};

// out = (source - mean) / sqrt(variance + eps) * weight + bias, along each row. With the `grad` of
// that result, `out` is the gradient of `source`. All arrays are contiguous and start on 16 bytes,
// and `cols` is a multiple of 8.
struct Sp24NormArgs {
  Sp24Queue queue;
  int64_t rows, cols;
  Sp24Dtype source_dtype, result_dtype, parameter_dtype;
  double eps;
  int64_t centers;                            // or else the mean is taken for 0
  int64_t adds_one;                           // to the weight
  const void *source, *weight, *bias, *grad;  // all but the first may be null
  void* out;
  Sp24ColumnSums weight_grad, bias_grad;
  int64_t most_parts;
};

// The logarithm of the sum of each counted row's exponentials, and 0 for the other rows.
struct Sp24LogSumExpArgs {
  Sp24Queue queue;
  int64_t rows, cols;
  Sp24Dtype dtype;
  const void* logits;  // contiguous
  const bool* counted;
  float* out;
};

// The sum of up to two terms, times slope - curvature * logit^2:
//   weight * (softmax - the label's indicator)
//   teacher's weight * (softmax(logits / temperature) - softmax(teacher / temperature))
// A term is absent if its weights are null, and zero in a row whose weight is. The result's `top`
// is an unbiased estimate, and no form is FP8. fp32 logits take the second term alone, and give
// only `plain`, in fp32.
struct Sp24LossGradientArgs {
  Sp24Queue queue;
  int64_t rows, cols;
  Sp24Dtype dtype;
  Sp24Matrix logits;
  const int64_t* labels;
  const float *log_sums, *weights;
  Sp24Dtype teacher_dtype;
  Sp24Matrix teacher;
  const float *teacher_log_sums, *teacher_weights;  // the first as SP24_DIVERGENCE writes them
  double temperature, slope, curvature;
  uint64_t* noise_key;
  Sp24Result result;
};

// Each of a batch's tokens chooses `active` experts. Choice j of token t has the index
// t * active + j, and a row of its own among those that are sorted by expert.
struct Sp24Routing {
  int64_t tokens, active, rows;
  const int32_t* choices;  // each row's, or -1 for padding
  const int32_t* places;   // each choice's row, or -1 if it names no expert
};

// Row r = its choice's token * its choice's score, and padding is zero. `cols` is a multiple of 8.
struct Sp24GatherArgs {
  Sp24Queue queue;
  Sp24Routing routing;
  int64_t cols;
  Sp24Dtype dtype, out_dtype;  // the same, or an FP8 `out_dtype`
  Sp24WithAmax tokens;
  Sp24WithAmax scores;  // fp32, and may be null
  double factor;        // as in Sp24ScaleArgs
  uint64_t* noise_key;
  Sp24Result result;
};

// Token t = the sum of its choices' rows, each times its score, in the order of the choices.
struct Sp24CombineArgs {
  Sp24Queue queue;
  Sp24Routing routing;
  int64_t cols;
  Sp24Dtype dtype, out_dtype;
  const void* rows;
  const float* scores;  // may be null
  void* out;
};

// The gradient of that by each score: the dot product of the choice's row and its token.
struct Sp24ScoreGradientsArgs {
  Sp24Queue queue;
  Sp24Routing routing;
  int64_t cols;
  Sp24Dtype dtype;
  const void *rows, *tokens;
  float* out;
};

// Arrays are contiguous and start on 16 bytes, and `count` is a multiple of 8.
struct Sp24AddArgs {
  Sp24Queue queue;
  int64_t count;
  Sp24Dtype dtype, out_dtype;
  const void *left, *right;
  void* out;
};

// Each counted row's Kullback-Leibler divergence of the student's softmax from the teacher's.
// Other rows give zeros, and are not read.
struct Sp24DivergenceArgs {
  Sp24Queue queue;
  int64_t rows, cols;
  Sp24Dtype student_dtype, teacher_dtype;
  double temperature;
  Sp24Matrix student, teacher;  // each row is contiguous
  const bool* counted;
  float* by_row;
  float* log_sums;  // [rows, 2]: of the student's and of the teacher's logits over the temperature
};

struct Sp24Weight {
  int64_t rows, cols;
  Sp24Matrix values, grad;
  uint16_t *mask, *previous_mask;
  // For each 4x4 tile, the first two pruned values of each of its rows. It starts on 16 bytes. If
  // it is null, they are zero and stay so.
  void* pruned;
};

// Work on a whole model's weights. Each operation reads only the fields that it needs.
struct Sp24WeightsArgs {
  Sp24Queue queue;
  int64_t count;
  const Sp24Weight* weights;  // in CPU memory
  Sp24Dtype dtype;
  Sp24Rule rule;            // SP24_SELECT_MASKS, SP24_MERGE and SP24_REFRESH
  double decay;             // SP24_DECAY: grad += M ? 0 : decay * grad_scale * values
  const float* grad_scale;  // may be null
  // SP24_TALLY: [count, 256, 4] partial sums of the kept entries, the flipped entries, the squares
  // of the kept values, and the squares of all values
  double* tallies;
};

// Casts each row to e4m3, divided by its own scale, which takes its largest magnitude to 448. A
// `gated` source has 2 * cols columns, and stands for act(left half) * right half. It needs Hopper.
struct Sp24CastRowsArgs {
  Sp24Queue queue;
  int64_t rows, cols;  // `cols` is a multiple of 8
  Sp24Dtype dtype;
  const void* source;  // it starts on 16 bytes, and so does each of its rows
  int64_t stride;
  int64_t gated;
  Sp24Activation activation;
  uint8_t* out;  // contiguous
  float* scales;
};

struct Sp24UnpackArgs {
  Sp24Queue queue;
  int64_t rows, cols;
  int64_t element_bytes;
  const void* packed;
  void* out;  // row-major and contiguous
};

// The GEMM of a packed [m, k] matrix S and a dense [n, k] matrix D: out = S D^T as [m, n], or
// with `out_transposed` out = D S^T as [n, m]. The bias runs along the last axis of `out`.
// `dense` and a 16-bit `out` start on 16 bytes, and so does each of their lines in memory.
// FP8 operands and an fp32 `out` need Hopper.
struct Sp24GemmArgs {
  Sp24Queue queue;
  int64_t m, n, k;
  Sp24Dtype sparse_dtype, dense_dtype, out_dtype;
  const void* packed;
  const void* dense;
  int64_t dense_stride;
  int64_t dense_transposed;  // D lies in memory as [k, n]; not for FP8
  void* out;
  int64_t out_stride;
  int64_t out_transposed;
  const void* bias;  // may be null
  Sp24Dtype bias_dtype;
  const float *sparse_scale, *dense_scale;  // FP8 only: both multiply the result
  int64_t promote;   // FP8 only: move the tensor cores' short sums to fp32 every 128 terms
  int64_t is_wgrad;  // FP8 only: all terms of a sum may agree in sign, so carry it more often
  int64_t splits;    // an fp32 `out` holds this many partial sums, one matrix after another
  // An Sp24Kernel, or 0 for the mma.sp kernel, or one of Hopper's tiled kernels, which follow it up
  // to sp24_gemm_kernel_count().
  int64_t kernel;
  // Unless this is null, S is a stack of [m, k] matrices with m a multiple of 64, and each row of D
  // has the index of its own here. The streaming kernel then runs, and casts any number of rows.
  const int64_t* choices;
};

// One GEMM for each group of rows, in one launch. Only the GPU reads where the groups end.
//
// SP24_STACKED_ROWS and SP24_STACKED_COLUMNS divide n. S has an [m, k] matrix for each group, one
// below the other or side by side, and `out` is transposed and 16-bit. The next two are the same
// with the roles exchanged: they divide the m of a packed S, D is the stack, and `out` is not
// transposed. Rows past the last group are not written. SP24_SUMS divides k, and `out` holds each
// group's sum, one matrix after another.
enum Sp24Grouping : int64_t {
  SP24_STACKED_ROWS,
  SP24_STACKED_COLUMNS,
  SP24_DENSE_STACKED_ROWS,
  SP24_DENSE_STACKED_COLUMNS,
  SP24_SUMS,
};

// The two sizes that are not divided are multiples of 64. It needs Hopper.
struct Sp24GroupedGemmArgs {
  Sp24GemmArgs gemm;  // with no bias; `promote` and what follows it are not read
  Sp24Grouping grouping;
  int64_t groups;
  const int32_t* ends;  // ascending multiples of 128
  int64_t stride;       // of the lines of an S that is dense, or 0 for a packed one
  int64_t transposed;   // a dense S lies in memory with k as its slow axis; not for FP8
};

struct Sp24DenseOperand {
  const void* data;
  int64_t stride;
  int64_t transposed;  // it lies in memory with k as its slow axis; not for FP8
  Sp24Dtype dtype;
  const float* scale;  // FP8 only
};

// out = L R^T (+ bias) by cuBLASLt, for an [m, k] L, an [n, k] R and a contiguous `out`.
struct Sp24DenseGemmArgs {
  Sp24Queue queue;
  int64_t m, n, k;
  Sp24DenseOperand left, right;
  void* out;
  Sp24Dtype out_dtype;
  const void* bias;  // may be null; in `out_dtype`, and on 16 bytes
  void* workspace;
  int64_t workspace_bytes;
  int64_t accumulates;  // the product is added to what `out` holds
};

enum Sp24Operation : int64_t {
  SP24_END,
  SP24_SPARSIFY,
  SP24_PREPARE,
  SP24_COPY,
  SP24_UNPACK,
  SP24_SCALE,
  SP24_SUM,
  SP24_GEMM,
  SP24_DENSE_GEMM,
  SP24_SELECT_MASKS,
  SP24_DECAY,
  SP24_TALLY,
  SP24_ACTIVATE,
  SP24_ADD,
  SP24_GROUPED_GEMM,
  SP24_GATHER,
  SP24_COMBINE,
  SP24_SCORE_GRADIENTS,
  SP24_DIVERGENCE,
  SP24_MERGE,
  SP24_SPLIT,
  SP24_REFRESH,
  SP24_CAST_ROWS,
  SP24_LOG_SUM_EXP,
  SP24_LOSS_GRADIENT,
  SP24_NORM,
  SP24_CAST_MERGED,
};

// A program is a run of launches that ends in SP24_END. Each header is followed by the words of its
// operation's struct, without the queue. A word whose bit is set in `relative` stands for an
// address: its top 16 bits index the call's buffers, and the rest is an offset in bytes.
struct Sp24Launch {
  Sp24Operation operation;
  int64_t words;
  uint64_t relative;
};

SP24_EXPORT int sp24_interface_version();
SP24_EXPORT int sp24_gemm_kernel_count();
// The buffers' addresses follow `queue` in memory. Returns null, or a static message.
SP24_EXPORT const char* sp24_run(const Sp24Launch* program, const Sp24Queue* queue);
