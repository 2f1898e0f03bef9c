// The host compiler has this header and clang's wheel does not. These are the names that programs mostly use.
extern "C" {
typedef struct { void *opaque; } omp_lock_t;
double omp_get_wtime();
double omp_get_wtick();
int omp_get_thread_num();
int omp_get_num_threads();
int omp_get_max_threads();
int omp_get_num_procs();
int omp_in_parallel();
void omp_set_num_threads(int);
void omp_set_dynamic(int);
void omp_set_nested(int);
void omp_init_lock(omp_lock_t *);
void omp_destroy_lock(omp_lock_t *);
void omp_set_lock(omp_lock_t *);
void omp_unset_lock(omp_lock_t *);
}
