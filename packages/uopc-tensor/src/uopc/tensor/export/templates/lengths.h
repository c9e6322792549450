/* The sizes that are chosen at each call, and the most that each can be. */
typedef struct { int64_t $length_names; } ${name}_lengths;
$capacities

/* The number of elements in each array, and its shape. The last axis is contiguous. */
typedef struct {
$measures
} ${name}_sizes;

/* Gives the sizes of the arrays at these lengths. Like ${name}_run, it returns
 * ${NAME}_WRONG_LENGTH for a length below 0 or above its capacity.$requirements */
int ${name}_measure(${name}_lengths lengths, ${name}_sizes *sizes);
