//! The allocators that can be tried, and where they are installed.

use std::env;
use std::fmt;
use std::path::{Path, PathBuf};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    #[default]
    Glibc,
    Jemalloc,
    Mimalloc,
    Tcmalloc,
    /// A library of the user's, whose settings are not known.
    Other,
}

impl Family {
    pub const PRELOADED: [Family; 3] = [Family::Jemalloc, Family::Mimalloc, Family::Tcmalloc];

    pub fn name(self) -> &'static str {
        match self {
            Family::Glibc => "glibc",
            Family::Jemalloc => "jemalloc",
            Family::Mimalloc => "mimalloc",
            Family::Tcmalloc => "tcmalloc",
            Family::Other => "this library",
        }
    }

    pub fn of_file(name: &str) -> Family {
        let name = name.rsplit('/').next().unwrap_or(name);
        Family::PRELOADED.into_iter().find(|own| name.contains(own.name())).unwrap_or(Family::Other)
    }

    /// The allocator that reads this variable.
    pub fn of_variable(name: &str) -> Option<Family> {
        Some(match name {
            "MALLOC_CONF" => Family::Jemalloc,
            "GLIBC_TUNABLES" => Family::Glibc,
            _ if name.starts_with("MALLOC_") => Family::Glibc,
            _ if name.starts_with("MIMALLOC_") => Family::Mimalloc,
            _ if name.starts_with("TCMALLOC_") => Family::Tcmalloc,
            _ => return None,
        })
    }

    /// Its packages in Debian and in Fedora.
    pub fn packages(self) -> (&'static str, &'static str) {
        match self {
            Family::Jemalloc => ("libjemalloc2", "jemalloc"),
            Family::Mimalloc => ("libmimalloc-dev", "mimalloc"),
            Family::Tcmalloc => ("libtcmalloc-minimal4", "gperftools-libs"),
            Family::Glibc | Family::Other => ("", ""),
        }
    }

    pub fn find(self) -> Result<PathBuf, NotInstalled> {
        let files: &[&str] = match self {
            Family::Jemalloc => &["libjemalloc.so.2", "libjemalloc.so.1", "libjemalloc.so"],
            Family::Mimalloc => {
                &["libmimalloc.so.2", "libmimalloc.so.3", "libmimalloc.so.1", "libmimalloc.so"]
            }
            Family::Tcmalloc => {
                &["libtcmalloc_minimal.so.4", "libtcmalloc.so.4", "libtcmalloc_minimal.so"]
            }
            Family::Glibc | Family::Other => &[],
        };
        files.iter().find_map(|name| find_file(name)).ok_or(NotInstalled(self))
    }
}

#[derive(Debug, Clone, Copy)]
pub struct NotInstalled(pub Family);

impl NotInstalled {
    pub fn help(self) -> String {
        let (debian, fedora) = self.0.packages();
        format!("install it with `apt install {debian}` or `dnf install {fedora}`")
    }
}

impl fmt::Display for NotInstalled {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} is not installed", self.0.name())
    }
}

/// Looks where the loader would, or only in `POOLSCOPE_ALLOCATOR_PATH` if that is set. The working
/// directory is never searched, since it may have come with the trace.
pub fn find_file(name: &str) -> Option<PathBuf> {
    let listed = |variable| env::var_os(variable).map(|paths| env::split_paths(&paths).collect());
    let directories: Vec<PathBuf> = listed("POOLSCOPE_ALLOCATOR_PATH").unwrap_or_else(|| {
        let own = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
        let system = ["/usr/local/lib", "/usr/local/lib64", &own, "/usr/lib64", "/usr/lib"];
        let conda = env::var_os("CONDA_PREFIX").map(|prefix| Path::new(&prefix).join("lib"));
        let first: Vec<PathBuf> = listed("LD_LIBRARY_PATH").unwrap_or_default();
        first.into_iter().chain(system.map(PathBuf::from)).chain(conda).collect()
    });
    let absolute = directories.iter().filter(|directory| directory.is_absolute());
    absolute.map(|directory| directory.join(name)).find(|path| path.is_file())
}
