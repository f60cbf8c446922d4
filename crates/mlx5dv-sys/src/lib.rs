//! The part of libmlx5 that drainline uses, loaded at run time, and the formats of its rings.
//!
//! Names and meanings are those of `infiniband/mlx5dv.h`, to which a test holds them.
#![allow(non_camel_case_types, missing_docs)]

mod types;

use std::ffi::c_int;

use drainline_rdma_core_sys::{
    ibv_context, ibv_cq, ibv_cq_init_attr_ex, ibv_device, ibv_qp, ibv_qp_init_attr_ex, library,
};
pub use types::*;

library! {
    /// The exported functions of libmlx5.
    Mlx5 from c"libmlx5.so.1" in "ibverbs-providers" {
        c"MLX5_1.8" fn mlx5dv_is_supported(*mut ibv_device) -> bool;
        // C returns an `ibv_cq_ex`, which begins with the fields of an `ibv_cq`.
        c"MLX5_1.1" fn mlx5dv_create_cq(
            *mut ibv_context, *mut ibv_cq_init_attr_ex, *mut mlx5dv_cq_init_attr
        ) -> *mut ibv_cq;
        c"MLX5_1.3" fn mlx5dv_create_qp(
            *mut ibv_context, *mut ibv_qp_init_attr_ex, *mut mlx5dv_qp_init_attr
        ) -> *mut ibv_qp;
        c"MLX5_1.2" fn mlx5dv_init_obj(*mut mlx5dv_obj, u64) -> c_int;
    }
}
