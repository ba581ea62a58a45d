//! A small real kernel. It is PTX, which the driver compiles, so building needs no `nvcc`.

use std::sync::Arc;

use pinpool::cudarc::{
    driver::{CudaContext, CudaFunction, DriverError},
    nvrtc::Ptx,
};

const PTX: &str = "
.version 7.0
.target sm_50
.address_size 64

.visible .entry scale_add(
    .param .u64 from, .param .u64 to, .param .u32 len, .param .f32 scale, .param .f32 add)
{
    .reg .pred %outside;
    .reg .u32 %block, %width, %thread, %index, %len;
    .reg .u64 %from, %to, %offset;
    .reg .f32 %value, %scale, %add;

    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %index, %block, %width, %thread;
    ld.param.u32 %len, [len];
    setp.ge.u32 %outside, %index, %len;
    @%outside ret;

    ld.param.u64 %from, [from];
    ld.param.u64 %to, [to];
    ld.param.f32 %scale, [scale];
    ld.param.f32 %add, [add];
    mul.wide.u32 %offset, %index, 4;
    add.u64 %from, %from, %offset;
    add.u64 %to, %to, %offset;
    ld.f32 %value, [%from];
    fma.rn.f32 %value, %value, %scale, %add;
    st.f32 [%to], %value;
    ret;
}
";

/// `scale_add(from: *const f32, to: *mut f32, len: u32, scale: f32, add: f32)`, which sets
/// `to[i] = from[i] * scale + add` with one rounding.
pub fn scale_add(context: &Arc<CudaContext>) -> Result<CudaFunction, DriverError> {
    context.load_module(Ptx::from_src(PTX))?.load_function("scale_add")
}
