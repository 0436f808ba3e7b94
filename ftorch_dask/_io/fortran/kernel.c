/* The kernel of the scheme $name, written by ftorch_dask. See ${name}_kernel.h.
 *
 * A tile of columns goes through a list of steps, with one column in each lane of a vector. Every
 * operation is exactly rounded and in a fixed order, so each form of the code gives the same bits.
 */
#include <float.h>

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || \
    (defined(__GCC_IEC_559) && __GCC_IEC_559 == 0)
#error "Fast math would change this scheme's results. Compile this file without -ffast-math, -Ofast or their parts."
#endif
#if FLT_EVAL_METHOD != 0 && FLT_EVAL_METHOD != 16
#error "Excess precision would change this scheme's results. Compile this file with -msse2 -mfpmath=sse."
#endif
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "This scheme's tables are for a little-endian processor."
#endif

#if defined(__clang__)
#pragma float_control(precise, on)
#pragma STDC FP_CONTRACT OFF
#elif defined(__GNUC__) && !defined(__NVCOMPILER) && !defined(__INTEL_COMPILER)
#pragma GCC optimize("fp-contract=off")
#else
#pragma STDC FP_CONTRACT OFF
#endif

/* The most bytes in a vector. With 32 there is no AVX-512, and with 0 only plain C99. */
#ifndef FTORCH_DASK_VECTOR_BYTES
#if (defined(__clang__) || __GNUC__ >= 9) && !defined(__NVCOMPILER) && !defined(__INTEL_COMPILER)
#define FTORCH_DASK_VECTOR_BYTES 64
#else
#define FTORCH_DASK_VECTOR_BYTES 0
#endif
#endif
#if defined(__x86_64__) && FTORCH_DASK_VECTOR_BYTES >= 32
#include <immintrin.h>
#define HAS_AVX2
#if FTORCH_DASK_VECTOR_BYTES >= 64
#define HAS_AVX512
#endif
#elif defined(__aarch64__) && FTORCH_DASK_VECTOR_BYTES >= 16
#include <arm_neon.h>
#define HAS_NEON
#endif
#define HAS_PLAIN

#include <fenv.h>
#include <math.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "${name}_kernel.h"

#define COUNT(list) ((int)(sizeof(list) / sizeof *(list)))
#define ACCESS(kind, type) \
  UNUSED static inline type load_##kind(const char *at) { type x; memcpy(&x, at, sizeof x); return x; } \
  UNUSED static inline void store_##kind(char *at, type x) { memcpy(at, &x, sizeof x); }
#ifdef __GNUC__
#define UNUSED __attribute__((unused))
#else
#define UNUSED
#endif
ACCESS(float, float) ACCESS(double, double) ACCESS(i32, int32_t) ACCESS(i64, int64_t) ACCESS(ptr, char *)

#if FTORCH_DASK_VECTOR_BYTES
/* A vector may lie at any address, over data of any type. */
#define VECTOR(type, n) typedef type type##_##n __attribute__((vector_size(n * sizeof(type)), aligned(1), may_alias));
#define VECTORS(type) VECTOR(type, 2) VECTOR(type, 4) VECTOR(type, 8) VECTOR(type, 16)
VECTORS(float) VECTORS(double) VECTORS(int32_t) VECTORS(uint32_t) VECTORS(int64_t) VECTORS(uint64_t)
#endif

typedef $real real;
typedef void step_code(char *record, char *cells, char *rows, int64_t first, char *queue, int64_t count);
typedef void draw_code(char *identities, char *values, int64_t samples, int64_t blocks, int64_t seed,
                       int64_t number, int64_t count);
struct form { int lanes; step_code *const *steps; draw_code *const *draws; };
union field { int64_t number; const void *address; };

$steps

/* Each argument: its byte in a tile's rows, its core axes, and its values in the self-test. */
static const struct array { ptrdiff_t row; int axes, size, shape[$axes]; const void *test; } arrays[] = {
$arrays
};
/* Each draw: its byte in the rows, its groups of four numbers, and its code. The last is unused. */
static const struct { ptrdiff_t row; int blocks, code; } draws[] = {$draws{0, 0, 0}};
enum { INPUTS = $inputs };
enum { OUTSIDE_ROW = $outside, NAN_ROW = $nan, INDEX_ROW = $index }; /* each flag's byte in the rows, or -1 */
enum { NAN_STATUS = $nan_status }; /* 0 if such a column is skipped, and then its indices do not matter */

static const struct form *best_form(void) {
#ifdef HAS_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) return &avx512;
#endif
#ifdef HAS_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return &avx2;
#endif
#ifdef HAS_NEON
  return &neon;
#endif
  return &plain;
}

/* Copies a line of values, which lie `along` bytes apart, between an array and its rows. Of each it
 * takes `count` columns, which lie `across` apart. An input's last one fills the other lanes. */
static void copy(char *at, ptrdiff_t along, ptrdiff_t across, char *rows, int length, int count,
                 int writes) {
  enum { SIZE = sizeof(real), ROW = TILE * SIZE };
  if (count == TILE && across == SIZE) {
    for (int k = 0; k < length; k++)
      if (writes) memcpy(at + k * along, rows + k * ROW, ROW);
      else memcpy(rows + k * ROW, at + k * along, ROW);
  } else if (writes) {
    for (int i = 0; i < count; i++)
      for (int k = 0; k < length; k++) memcpy(at + k * along + i * across, rows + k * ROW + i * SIZE, SIZE);
  } else {
    for (int k = 0; k < length; k++, at += along, rows += ROW) {
      real last = load_$real(at + (count - 1) * across);
      for (int i = 0; i < TILE; i++) store_$real(rows + i * SIZE, last);
      for (int i = 0; i < count - 1; i++) memcpy(rows + i * SIZE, at + i * across, SIZE);
    }
  }
}

/* Reads the inputs, or writes the outputs, for `count` columns from the `first`. */
static void move(void *const *places, char *rows, int64_t first, int count, int writes) {
  for (int a = 0; a < COUNT(arrays); places += 2 + arrays[a++].axes) {
    const struct array *array = &arrays[a];
    char *start = places[0];
    ptrdiff_t across = (char *)places[1] - start, along = (char *)places[1 + array->axes] - start;
    int length = array->axes ? array->shape[array->axes - 1] : 1;
    if (writes != (a >= INPUTS)) continue;
    for (int done = 0; done < array->size; done += length) {
      char *at = start + first * across;
      for (int axis = array->axes - 2, left = done / length; axis >= 0; left /= array->shape[axis--])
        at += left % array->shape[axis] * ((char *)places[2 + axis] - start);
      copy(at, along, across, rows + array->row + done * TILE * sizeof(real), length, count, writes);
    }
  }
}

/* SplitMix64's hash of a label, from the hash of its dim's name. */
static uint64_t hashed(uint64_t dim, int64_t label) {
  uint64_t x = (uint64_t)label * 0x9E3779B97F4A7C15u + dim;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9u;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBu;
  return x ^ (x >> 31);
}

static int is_set(const char *rows, ptrdiff_t row, int lane) {
  return row >= 0 && load_float(rows + row + lane * sizeof(float)) != 0;
}

int ${name}_kernel_run(int64_t columns, void *const *places, int64_t seed, int64_t step,
                       const int64_t *index, signed char *outside) {
  const struct form *form = best_form();
  int status = 0;
  fenv_t callers;
  /* On the heap, since a thread's stack may be too small. */
  char *memory = malloc((size_t)64 + CELL_BYTES + ROW_BYTES + QUEUE_BYTES);
  if (!memory) return 2;
  char *cells = memory + (64 - (uintptr_t)memory % 64), *rows = cells + CELL_BYTES, *queue = rows + ROW_BYTES;
  memset(queue, 0, 16);
  /* The host may trap exceptions, flush tiny numbers to zero, or round another way. */
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  for (int64_t first = 0; first < columns && !status; first += TILE) {
    int count = columns - first < TILE ? (int)(columns - first) : TILE;
    int unit = form->lanes > FEWEST_LANES ? form->lanes : FEWEST_LANES, lanes = (count + unit - 1) / unit * unit;
    move(places, rows, first, count, 0);
    for (int d = 0; d < COUNT(draws) - 1; d++) {
      uint64_t identities[TILE];
      for (int i = 0; i < TILE; i++)
        identities[i] = hashed($step_dim, step) - hashed($step_dim, 0) - hashed($column_dim, 0) +
                        hashed($column_dim, index[first + (i < count ? i : count - 1)]);
      form->draws[draws[d].code]((char *)identities, rows + draws[d].row, TILE, draws[d].blocks, seed, d, lanes);
    }
    for (int s = 0; s < (count > 1 ? COUNT(tile_records) : COUNT(lone_records)); s++) {
      const union field *record = count > 1 ? tile_records[s] : lone_records[s];
      int64_t once = record[RECORD].number; /* set for a step whose lanes are not columns */
      form->steps[record->number]((char *)record, cells, rows, 0, queue, once ? 1 : lanes);
    }
    move(places, rows, first, count, 1);
    for (int i = 0; i < count; i++) {
      if (outside) outside[first + i] = (signed char)is_set(rows, OUTSIDE_ROW, i);
      if (!status) status = is_set(rows, NAN_ROW, i) ? NAN_STATUS : is_set(rows, INDEX_ROW, i) ? 4 : 0;
    }
  }
  fesetenv(&callers);
  free(memory);
  return status;
}

int ${name}_kernel_self_test(void) {
  enum { COLUMNS = $test_columns };
  void *places[COUNT(arrays) * (2 + $axes)], **place = places;
  int64_t index[COLUMNS];
  size_t size = 0;
  for (int i = 0; i < COLUMNS; i++) index[i] = i;
  for (int a = INPUTS; a < COUNT(arrays); a++) size += (size_t)COLUMNS * arrays[a].size;
  real *results = calloc(size, sizeof(real)), *next = results;
  if (!results) return 2;
  for (int a = 0; a < COUNT(arrays); a++) {
    real *start = a < INPUTS ? (real *)arrays[a].test : next;
    int stride = arrays[a].size;
    next += a < INPUTS ? 0 : COLUMNS * stride;
    *place++ = start;
    *place++ = start + stride;
    for (int axis = 0; axis < arrays[a].axes; axis++) *place++ = start + (stride /= arrays[a].shape[axis]);
  }
  int status = ${name}_kernel_run(COLUMNS, places, $test_seed, $test_step, index, NULL);
  next = results;
  for (int a = INPUTS; a < COUNT(arrays) && !status; a++)
    for (int i = 0; i < COLUMNS * arrays[a].size; i++, next++) {
      real wanted = load_$real((const char *)arrays[a].test + i * sizeof(real));
      if (memcmp(next, &wanted, sizeof(real)) && !(isnan(*next) && isnan(wanted))) status = 5;
    }
  free(results);
  return status;
}
