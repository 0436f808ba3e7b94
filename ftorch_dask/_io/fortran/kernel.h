$about
#ifndef ${name}_kernel_h
#define ${name}_kernel_h

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The symbols have a hash of the kernel, so that an object from an earlier export does not link. */
#define ${name}_kernel_run ${name}_kernel_$stamp
#define ${name}_kernel_self_test ${name}_test_$stamp

/* Runs so many columns. For each of the arrays of $real that are listed above, `places` has the
 * address of its first element, and then that of the next along each of its axes, starting with
 * the columns. With one element along an axis, that address is not used.
 *
 * Only a model that draws reads `seed`, `step` and each column's global `index`. `outside` may be
 * null, or gets a 1 for each column that leaves the training range, and a 0 for the rest.
 *
 * Returns 0, or 2 if there is no memory, 3 for a NaN that is refused, 4 for an index out of range.
 */
int ${name}_kernel_run(int64_t columns, void *const *places, int64_t seed, int64_t step,
                       const int64_t *index, signed char *outside);

/* Runs some stored columns. Returns 0 if they give their offline results, and otherwise 5. */
int ${name}_kernel_self_test(void);

#ifdef __cplusplus
}
#endif

#endif
