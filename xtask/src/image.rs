//! Archives that are the same on every build, and an OCI image made with no container daemon.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};

use crate::{arch::Arch, shell::Run as _};

pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// What is in `directory`, in order, and owned by root.
pub fn pack(directory: &Path, archive: &Path) -> Result<()> {
    fn add(tar: &mut tar::Builder<File>, directory: &Path, name: &Path) -> Result<()> {
        let mut entries = fs::read_dir(directory)?.collect::<Result<Vec<_>, _>>()?;
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let name = name.join(entry.file_name());
            tar.append_path_with_name(entry.path(), &name)?;
            if entry.file_type()?.is_dir() {
                add(tar, &entry.path(), &name)?;
            }
        }
        Ok(())
    }
    let mut tar = tar::Builder::new(File::create(archive)?);
    tar.mode(tar::HeaderMode::Deterministic);
    add(&mut tar, directory, Path::new(""))?;
    Ok(tar.finish()?)
}

/// Adds `.gz` to its name.
pub fn compress(archive: &Path) -> Result<()> {
    Command::new("gzip").args(["--force", "--no-name"]).arg(archive).run()
}

/// An OCI archive with one layer for each architecture. `run` is its process's configuration. With
/// one architecture, `docker load` takes it too.
pub fn write(
    roots: &[(Arch, PathBuf)],
    repository: &str,
    tag: &str,
    run: &Value,
    archive: &Path,
) -> Result<()> {
    let layout = archive.with_extension("layout");
    let _ = fs::remove_dir_all(&layout);
    fs::create_dir_all(layout.join("blobs/sha256"))?;
    let path = |blob: &Value| {
        format!("blobs/{}", blob["digest"].as_str().unwrap_or_default().replace(':', "/"))
    };
    let store = |kind: &str, bytes: &[u8]| {
        let (kind, digest) =
            (format!("application/vnd.oci.image.{kind}"), format!("sha256:{}", sha256(bytes)));
        let blob = json!({"mediaType": kind, "digest": digest, "size": bytes.len()});
        fs::write(layout.join(path(&blob)), bytes).map(|()| blob)
    };

    let name = format!("{repository}:{tag}");
    let (mut manifests, mut for_docker) = (Vec::new(), Vec::new());
    for (arch, root) in roots {
        // Not compressed, because a push does that.
        pack(root, archive)?;
        let layer = store("layer.v1.tar", &fs::read(archive)?)?;
        let files = json!({"type": "layers", "diff_ids": [layer["digest"]]});
        let platform = json!({"architecture": arch.to_string(), "os": "linux"});
        let mut config = platform.clone();
        (config["config"], config["rootfs"]) = (run.clone(), files);
        let config = store("config.v1+json", config.to_string().as_bytes())?;
        for_docker
            .push(json!({"Config": path(&config), "RepoTags": [name], "Layers": [path(&layer)]}));
        let kind = "application/vnd.oci.image.manifest.v1+json";
        let manifest =
            json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": [layer]});
        let mut manifest = store("manifest.v1+json", manifest.to_string().as_bytes())?;
        manifest["platform"] = platform;
        manifests.push(manifest);
    }
    let index = |manifests: &[Value]| json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": manifests});
    let mut image = match &manifests[..] {
        [only] => only.clone(),
        several => store("index.v1+json", index(several).to_string().as_bytes())?,
    };
    image["annotations"] =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": tag});
    fs::write(layout.join("oci-layout"), json!({"imageLayoutVersion": "1.0.0"}).to_string())?;
    fs::write(layout.join("index.json"), index(&[image]).to_string())?;
    if roots.len() == 1 {
        fs::write(layout.join("manifest.json"), json!(for_docker).to_string())?;
    }
    pack(&layout, archive)?;
    Ok(fs::remove_dir_all(layout)?)
}
