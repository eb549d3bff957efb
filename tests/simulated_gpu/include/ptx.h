// The PTX instructions that the kernels use, each named after its mnemonic. runtime/ptx.cpp
// implements them.
#pragma once
#include <cstdint>
#include <initializer_list>

namespace ptx {

void cvt_rn_f16_f32(unsigned short& result, float value);
void cvt_rn_bf16_f32(unsigned short& result, float value);
void cvt_f32_f16(float& result, unsigned short bits);
void cvt_rn_f16x2_f32(unsigned& result, float upper, float lower);
void cvt_rn_bf16x2_f32(unsigned& result, float upper, float lower);
void ex2_approx_ftz_f32(float& result, float value);
void max_NaN_f32(float& result, float a, float b);
void min_NaN_f32(float& result, float a, float b);

inline void griddepcontrol_launch_dependents() {}
void griddepcontrol_wait();

void cp_async_cg_shared_global(unsigned address, const void* source, int source_bytes);
void cp_async_commit_group();
void cp_async_wait_group(int pending);

template <bool TRANSPOSED>
void load_matrices(unsigned& r0, unsigned& r1, unsigned& r2, unsigned& r3, unsigned address);
constexpr auto ldmatrix_sync_aligned_m8n8_x4_shared_b16 = load_matrices<false>;
constexpr auto ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16 = load_matrices<true>;

enum OperandType { f16, bf16, tf32 };

template <OperandType TYPE, int DEPTH>
void mma(float& c0, float& c1, float& c2, float& c3, unsigned a0, unsigned a1, unsigned a2, unsigned a3,
         unsigned b0, unsigned b1);
constexpr auto mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32 = mma<tf32, 8>;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 = mma<f16, 16>;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 = mma<bf16, 16>;

inline void mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32(float& c0, float& c1, float& c2, float& c3,
                                                             unsigned a0, unsigned a1, unsigned b0) {
  mma<f16, 8>(c0, c1, c2, c3, a0, a1, 0, 0, b0, 0);
}

void wgmma(OperandType type, std::initializer_list<float*> accumulators, uint64_t a, uint64_t b);
inline void fence_proxy_async_shared() {}
inline void wgmma_fence_sync_aligned() {}
void wgmma_commit_group_sync_aligned();
void wgmma_wait_group_sync_aligned(int pending);

}  // namespace ptx
