//! The errors with which CUDA and its libraries say that the device had no memory for them.
//!
//! They take their memory from the driver, so no pool records such a failure.

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct LibraryError {
    pub library: &'static str,
    /// False where the same words can have another cause.
    pub is_certain: bool,
}

/// In lower case. A library's message may quote CUDA's, so those of CUDA come last.
const MESSAGES: &[(&str, &str, bool)] = &[
    ("cublas_status_alloc_failed", "cuBLAS", true),
    ("cublas_status_not_initialized when calling `cublascreate", "cuBLAS", false),
    ("hipblas_status_alloc_failed", "hipBLAS", true),
    ("cudnn_status_alloc_failed", "cuDNN", true),
    ("cudnn_status_internal_error_device_allocation_failed", "cuDNN", true),
    ("unable to find an engine to execute this computation", "cuDNN", false),
    ("unable to find a valid cudnn algorithm", "cuDNN", false),
    ("cufft_alloc_failed", "cuFFT", true),
    ("cusolver_status_alloc_failed", "cuSOLVER", true),
    ("cusparse_status_alloc_failed", "cuSPARSE", true),
    ("cuda failure 2 'out of memory'", "NCCL", true),
    ("cuda failure 'out of memory'", "NCCL", true),
    ("failed to cuda calloc", "NCCL", true),
    ("triton error [cuda]: out of memory", "Triton", true),
    ("cuda error: out of memory", "CUDA", true),
    ("cuda driver error: out of memory", "CUDA", true),
    ("cudaerrormemoryallocation", "CUDA", true),
    ("cuda_error_out_of_memory", "CUDA", true),
    ("hip error: out of memory", "HIP", true),
];

impl LibraryError {
    pub fn of(message: &str) -> Option<LibraryError> {
        let message = message.to_lowercase();
        let found = MESSAGES.iter().find(|(words, ..)| message.contains(words));
        found.map(|&(_, library, is_certain)| LibraryError { library, is_certain })
    }
}
