//! Debian packages, fetched and unpacked without root and without touching the system's apt.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context as _, Result, ensure};

use crate::shell::Run as _;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub struct Apt {
    state: PathBuf,
    options: Vec<String>,
}

impl Apt {
    /// With the machine's sources and its knowledge of what is installed.
    pub fn of_this_machine(state: &Path) -> Result<Self> {
        Self::update(state, Vec::new())
    }

    /// With one release of Debian as the only source, for a machine that has nothing installed.
    pub fn of_release(state: &Path, release: &str, architecture: &str) -> Result<Self> {
        ensure!(
            Path::new(KEYRING).exists(),
            "install debian-archive-keyring, to verify Debian's packages"
        );
        fs::create_dir_all(state)?;
        let sources = state.join("sources.list");
        fs::write(
            &sources,
            format!("deb [arch={architecture} signed-by={KEYRING}] {} {release} main\n", mirror()?),
        )?;
        let options = vec![
            format!("Dir::Etc::SourceList={}", sources.display()),
            "Dir::Etc::SourceParts=-".into(),
            "Dir::State::Status=/dev/null".into(),
            format!("APT::Architecture={architecture}"),
            format!("APT::Architectures={architecture}"),
        ];
        Self::update(state, options)
    }

    fn update(state: &Path, mut options: Vec<String>) -> Result<Self> {
        for directory in ["lists/partial", "archives/partial"] {
            fs::create_dir_all(state.join(directory))?;
        }
        let user = nix::unistd::User::from_uid(nix::unistd::geteuid())?
            .map_or("root".into(), |user| user.name);
        options.extend([
            format!("Dir::State::Lists={}", state.join("lists").display()),
            format!("Dir::Cache={}", state.display()),
            format!("APT::Sandbox::User={user}"),
            "Debug::NoLocking=true".into(),
        ]);
        let apt = Self { state: state.to_owned(), options };
        // One unreachable source fails this, and may be one that we do not need.
        if let Err(error) = apt.command("update").run() {
            eprintln!("warning: {error:#}");
        }
        Ok(apt)
    }

    pub fn first_dependency(&self, package: &str) -> Result<String> {
        let mut query = self.program("apt-cache", "depends");
        let listed = query.arg(package).stdout(Stdio::piped()).read()?;
        let first = listed.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        Ok(first.with_context(|| format!("{package} depends on nothing"))?.to_owned())
    }

    fn command(&self, verb: &str) -> Command {
        self.program("apt-get", verb)
    }

    fn program(&self, program: &str, verb: &str) -> Command {
        let mut apt = Command::new(program);
        apt.args(self.options.iter().flat_map(|option| ["-o", option])).args(["-q", verb]);
        apt.current_dir(self.state.join("archives")).stdout(std::io::stderr());
        apt
    }

    /// The packages and what they need that the machine lacks.
    pub fn fetch(&self, packages: &[&str]) -> Result<Vec<PathBuf>> {
        self.command("install")
            .args(["--yes", "--download-only", "--no-install-recommends"])
            .args(packages)
            .run()?;
        self.archives()
    }

    /// One package, whatever it needs.
    pub fn fetch_alone(&self, package: &str) -> Result<PathBuf> {
        self.command("download").arg(package).run()?;
        self.archives()?.pop().context("apt-get downloaded nothing")
    }

    fn archives(&self) -> Result<Vec<PathBuf>> {
        let files = fs::read_dir(self.state.join("archives"))?.flatten().map(|entry| entry.path());
        Ok(files
            .filter(|path| path.extension().is_some_and(|extension| extension == "deb"))
            .collect())
    }
}

/// The Debian mirror that this machine uses, unless SOCKLB_DEBIAN_MIRROR names one.
fn mirror() -> Result<String> {
    if let Ok(mirror) = std::env::var("SOCKLB_DEBIAN_MIRROR") {
        return Ok(mirror);
    }
    let sources = Command::new("apt-get")
        .args(["indextargets", "--no-release-info", "--format", "$(REPO_URI)"])
        .read()?;
    let mirror = sources.lines().find(|source| {
        ["/debian", "/debian.list"].iter().any(|end| source.trim_end_matches('/').ends_with(end))
    });
    Ok(mirror
        .context("this machine uses no Debian mirror; set SOCKLB_DEBIAN_MIRROR to the URL of one")?
        .to_owned())
}

/// Moves the package's files into `root`.
pub fn unpack(archive: &Path, root: &Path) -> Result<()> {
    fs::create_dir_all(root)?;
    Command::new("dpkg-deb").arg("--extract").args([archive, root]).run()?;
    Ok(fs::remove_file(archive)?)
}
