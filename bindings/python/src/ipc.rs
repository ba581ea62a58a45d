//! The two ends of `pinpool.torch.DataLoader`'s shared memory.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use parking_lot::Mutex;
use pinpool::{
    RawBlocks,
    ipc::{self, Token},
};
use pyo3::{exceptions::PyValueError, prelude::*, types::PyDict};

use crate::{
    exception, owner,
    pool::{Block, NativePool, array_interface},
    settings::Settings,
};

/// It is `None` only while it drops.
#[pyclass(frozen, module = "pinpool._native")]
pub struct Consumer(Option<(ipc::Consumer, NativePool)>);

#[pymethods]
impl Consumer {
    /// The memory is not pinned until `pin` is called.
    #[new]
    fn new(py: Python<'_>, settings: &Settings, is_cache: bool) -> PyResult<Consumer> {
        let builder = settings.builder();
        let consumer = py.detach(|| ipc::Consumer::unpinned(builder)).map_err(exception)?;
        let pool = NativePool(owner::list(consumer.pool().clone(), "loaders", false, is_cache));
        Ok(Consumer(Some((consumer, pool))))
    }

    fn pin(&self, py: Python<'_>, device: usize) -> PyResult<()> {
        py.detach(|| self.inner().pin(&RawBlocks::global().context(device)?)).map_err(exception)?;
        self.pool().0.is_pinned.store(true, Relaxed);
        Ok(())
    }

    #[getter]
    fn address(&self) -> &str {
        self.inner().address()
    }

    #[getter]
    fn pool(&self) -> NativePool {
        NativePool(self.0.as_ref().expect("present until dropped").1.0.clone())
    }

    fn map_unpinned(&self) -> PyResult<Unpinned> {
        let (shift, mapping) = self.inner().map_unpinned().map_err(exception)?;
        Ok(Unpinned { shift: shift as isize, _mapping: Box::new(mapping) })
    }

    fn redeem(&self, token: &[u8]) -> PyResult<Block> {
        let lease = Token::from_bytes(token)
            .and_then(|token| self.inner().redeem(token))
            .map_err(exception)?;
        Block::new(lease, &self.pool())
    }

    fn revoke(&self, py: Python<'_>, pid: u32) -> PyResult<usize> {
        // The blocks that were out when that worker was forked may be free now.
        py.detach(|| RawBlocks::global().reclaim());
        py.detach(|| self.inner().revoke(pid)).map_err(exception)
    }
}

impl Consumer {
    fn inner(&self) -> &ipc::Consumer {
        &self.0.as_ref().expect("present until dropped").0
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        let (pool, consumer) = (self.pool(), self.0.take());
        // A tensor that outlives its loader should not keep all of the pool. Unpinning can wait for the GPU.
        let close = move || {
            drop(consumer);
            _ = pool.reclaimed().trim();
        };
        Python::try_attach(|py| py.detach(close));
    }
}

/// A consumer's memory again, `shift` bytes further on, where the driver takes it for ordinary memory.
#[pyclass(frozen, module = "pinpool._native")]
pub struct Unpinned {
    #[pyo3(get)]
    shift: isize,
    _mapping: Box<dyn Send + Sync>,
}

#[pyclass(module = "pinpool._native")]
pub struct Producer(ipc::Producer);

#[pymethods]
impl Producer {
    #[new]
    fn new(py: Python<'_>, address: &str) -> PyResult<Producer> {
        // SAFETY: the loader's workers reach the memory only through their blocks, and `parcel.py`
        // hands a block over only when no tensor of it is left.
        py.detach(|| unsafe { ipc::Producer::attach(address) }).map(Producer).map_err(exception)
    }

    /// It never waits for room.
    fn lease(&mut self, py: Python<'_>, size: usize) -> PyResult<Outgoing> {
        let mut block =
            py.detach(|| self.0.lease_timeout::<u8>(size, Duration::ZERO)).map_err(exception)?;
        Ok(Outgoing {
            ptr: block.as_mut_ptr().expose_provenance(),
            size,
            block: Mutex::new(Some(block)),
        })
    }
}

#[pyclass(frozen, module = "pinpool._native")]
pub struct Outgoing {
    #[pyo3(get)]
    ptr: usize,
    size: usize,
    block: Mutex<Option<ipc::Outgoing<u8>>>,
}

#[pymethods]
impl Outgoing {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        array_interface(py, self.ptr, self.size)
    }

    /// Returns the token. No view of the block may be left.
    fn hand_over(&self) -> PyResult<[u8; Token::LEN]> {
        let block = self
            .block
            .lock()
            .take()
            .ok_or_else(|| PyValueError::new_err("it was handed over before"))?;
        block.into_token().map(Token::to_bytes).map_err(exception)
    }
}
