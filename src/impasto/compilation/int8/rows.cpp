// The two passes around an int8 matmul on a CPU. Each reads a row once, and works on it in the cache.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

namespace {

constexpr int TILE = 16;  // the rotation within this many values is one small matmul, which vectorizes well

float widen(float value) { return value; }

float widen(uint16_t bfloat16) {
    uint32_t bits = uint32_t(bfloat16) << 16;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}

// ConvRot's Hadamard matrices are Kronecker powers of a 4 x 4 one, which is 1/2, but -1/2 on its anti-diagonal.
struct Hadamard16 {
    float rows[TILE][TILE];

    constexpr Hadamard16() : rows() {
        for (int i = 0; i < TILE; i++)
            for (int j = 0; j < TILE; j++) rows[i][j] = (i / 4 + j / 4 == 3) == (i % 4 + j % 4 == 3) ? 0.25f : -0.25f;
    }
};

void rotate_tiles(float* row, int64_t width) {
    static constexpr Hadamard16 hadamard;
    for (float* tile = row; tile < row + width; tile += TILE) {
        float rotated[TILE];
#pragma omp simd
        for (int j = 0; j < TILE; j++) {
            float sum = 0;
#pragma GCC unroll 16
            for (int i = 0; i < TILE; i++) sum += tile[i] * hadamard.rows[i][j];
            rotated[j] = sum;
        }
        std::memcpy(tile, rotated, sizeof rotated);
    }
}

// Applies the 4 x 4 matrix to each four values that lie `stride` apart.
void rotate_across(float* row, int64_t width, int64_t stride) {
    for (float* start = row; start < row + width; start += 4 * stride) {
        float *a = start, *b = a + stride, *c = b + stride, *d = c + stride;
#pragma omp simd
        for (int64_t i = 0; i < stride; i++) {
            float half_sum = (a[i] + b[i] + c[i] + d[i]) / 2, first = a[i], second = b[i];
            a[i] = half_sum - d[i];
            b[i] = half_sum - c[i];
            c[i] = half_sum - second;
            d[i] = half_sum - first;
        }
    }
}

// Compares bit patterns, which order a NaN above every number, so that a NaN reaches the output.
float largest_magnitude(const float* row, int64_t width) {
    int32_t largest = 0;
    for (int64_t i = 0; i < width; i++) {
        int32_t bits;
        std::memcpy(&bits, row + i, sizeof bits);
        largest = std::max(largest, bits & INT32_MAX);
    }
    float value;
    std::memcpy(&value, &largest, sizeof value);
    return value;
}

template <typename Input>
void quantize(const Input* input, int8_t* codes, float* scales, int64_t rows, int64_t width, int64_t group, int threads) {
#pragma omp parallel num_threads(threads) if (rows > 1)
    {
        std::vector<float> buffer(width);
        float* row = buffer.data();
#pragma omp for
        for (int64_t r = 0; r < rows; r++) {
            for (int64_t i = 0; i < width; i++) row[i] = widen(input[r * width + i]);
            if (group >= TILE) rotate_tiles(row, width);
            for (int64_t stride = group >= TILE ? TILE : 1; stride < group; stride *= 4) rotate_across(row, width, stride);
            scales[r] = std::max(largest_magnitude(row, width) / 127, 1e-30f);
            const float factor = 1 / scales[r];
            int8_t* output = codes + r * width;
#pragma omp simd
            for (int64_t i = 0; i < width; i++) output[i] = int8_t(int32_t(std::nearbyint(row[i] * factor)));
        }
    }
}

}  // namespace

// Rotates each `group` values of each row, and quantizes the row with its own scale. `input` is float32 or bfloat16.
extern "C" void quantize_rows(
    const void* input, int8_t* codes, float* scales, int64_t itemsize, int64_t rows, int64_t width, int64_t group,
    int64_t threads
) {
    if (itemsize == sizeof(float))
        quantize(static_cast<const float*>(input), codes, scales, rows, width, group, threads);
    else
        quantize(static_cast<const uint16_t*>(input), codes, scales, rows, width, group, threads);
}

// Replaces the matmul's int32 sums by the layer's float32 outputs, in place.
extern "C" void scale_sums(
    int32_t* sums, const float* row_scales, const float* column_scales, const float* bias, int64_t rows, int64_t width,
    int64_t threads
) {
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (int64_t r = 0; r < rows; r++) {
        int32_t* row = sums + r * width;
        const float row_scale = row_scales[r];
#pragma omp simd
        for (int64_t i = 0; i < width; i++) {
            float output = float(row[i]) * row_scale * column_scales[i] + bias[i];
            std::memcpy(row + i, &output, sizeof output);
        }
    }
}
