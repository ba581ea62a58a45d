//! A pool's settings, from arguments and the environment.

use pinpool::{Builder, Config, Pool, Source};
use pyo3::{
    exceptions::PyValueError,
    prelude::*,
    types::{IntoPyDict, PyDict},
};

use crate::exception;

/// Settings that are known to make a pool. Making them takes no CUDA call.
#[pyclass(frozen, eq, module = "pinpool._native")]
#[derive(PartialEq)]
pub struct Settings {
    /// Each replaces those before it: the defaults, the environment, and the arguments.
    layers: [Config; 3],
}

#[pymethods]
impl Settings {
    #[new]
    fn new(given: &Bound<'_, PyDict>, defaults: &Bound<'_, PyDict>) -> PyResult<Settings> {
        let read = |values| {
            pythonize::depythonize(values).map_err(|error| PyValueError::new_err(error.to_string()))
        };
        let from_env = Config::from_env().map_err(exception)?;
        let settings = Settings { layers: [read(defaults)?, from_env, read(given)?] };
        settings.builder().check(false).build_unpinned().map_err(exception)?;
        Ok(settings)
    }

    #[getter]
    fn is_managed(&self) -> bool {
        self.layers.iter().rev().find_map(|layer| layer.source) == Some(Source::Managed)
    }
}

/// The bytes of a size that is written as a pool's limit would be, or `None` if it is none.
#[pyfunction]
pub fn parse_size(size: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
    let values = [("limit", size)].into_py_dict(size.py())?;
    Ok(pythonize::depythonize::<Config>(&values).ok().and_then(|config| config.limit))
}

impl Settings {
    pub fn builder(&self) -> Builder {
        // Nothing here copies many ranges, and loading their kernel would wait for the GPU.
        self.layers.iter().cloned().fold(Pool::builder(), Builder::config).copy_kernel(false)
    }
}
