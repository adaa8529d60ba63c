"""The site's proxy, mirrors and CA, gathered in a folder that is mounted for the build and never copied in."""

import configparser
import os
import shlex
import shutil
import ssl
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import yaml

MOUNT_POINT = "/mnt"
_PASSED_ON = ("http_proxy", "https_proxy", "no_proxy", "all_proxy")
_PIP_KEYS = ("index-url", "extra-index-url", "trusted-host", "proxy", "timeout")
_CONDA_KEYS = ("channel_alias", "custom_channels", "mirrored_channels", "proxy_servers")
_CA_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "CONDA_SSL_VERIFY",
    "GIT_SSL_CAINFO",
)
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


def debian_mirror() -> str | None:
    """The mirror that this machine's apt uses."""
    if not shutil.which("apt-get"):
        return None
    query = ["apt-get", "indextargets", "--format", "$(LABEL) $(REPO_URI)"]
    lines = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False).stdout.splitlines()
    return next((line.split()[1] for line in lines if line.startswith("Debian http")), None)


def write_site_folder(folder: Path, chosen_mirror: str | None) -> None:
    folder.mkdir()
    variables = {name: value for name, value in os.environ.items() if name.lower() in _PASSED_ON}
    pip = _pip_settings()
    variables |= {"PIP_" + key.upper().replace("-", "_"): pip[key] for key in _PIP_KEYS if pip.get(key)}

    candidates = [*map(os.environ.get, _CA_VARIABLES), pip.get("cert"), ssl.get_default_verify_paths().cafile]
    bundles = {Path(path).resolve() for path in (*candidates, *_SYSTEM_BUNDLES) if path and os.path.isfile(path)}
    if bundles:
        (folder / "ca.pem").write_bytes(b"\n".join(path.read_bytes() for path in sorted(bundles)))
        variables |= dict.fromkeys((*_CA_VARIABLES, "MAMBA_SSL_VERIFY"), f"{MOUNT_POINT}/ca.pem")

    if mirror := chosen_mirror or debian_mirror():
        variables["IBSTACK_DEBIAN_MIRROR"] = mirror
    trust = f'Acquire::https::CaInfo "{MOUNT_POINT}/ca.pem";\n' if bundles else ""
    (folder / "apt.conf").write_text(_apt_proxies() + trust)

    (folder / "condarc.yaml").write_text(yaml.safe_dump(_conda_settings()))
    variables["MAMBARC"] = f"{MOUNT_POINT}/condarc.yaml"
    (folder / "site.sh").write_text("".join(f"export {k}={shlex.quote(v)}\n" for k, v in variables.items()))


def _apt_proxies() -> str:
    if not shutil.which("apt-config"):
        return ""
    query = ["apt-config", "dump", "Acquire::http::Proxy", "Acquire::https::Proxy"]
    return subprocess.run(query, capture_output=True, text=True, timeout=60, check=False).stdout


def _pip_settings() -> dict[str, str]:
    home = Path.home()
    files = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", home / ".pip/pip.conf", home / ".config/pip/pip.conf"]
    files += [Path(sys.prefix, "pip.conf"), os.environ.get("PIP_CONFIG_FILE", "")]
    parser = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error):
        parser.read(map(str, files))
    settings = {k.replace("_", "-"): v for s in ("global", "install") if s in parser for k, v in parser.items(s)}
    settings |= {k[4:].lower().replace("_", "-"): v for k, v in os.environ.items() if k.startswith("PIP_")}
    # The host's folders are not there during the build.
    return {k: " ".join(word for word in v.split() if not word.startswith("file:")) for k, v in settings.items()}


def _conda_settings() -> dict[str, object]:
    settings: dict[str, object] = {}
    files = ["/etc/conda/.condarc", "/etc/conda/condarc", Path.home() / ".condarc", Path.home() / ".mambarc"]
    for file in (*files, os.environ.get("CONDARC", ""), os.environ.get("MAMBARC", "")):
        with suppress(OSError, yaml.YAMLError, AttributeError):
            settings |= {k: v for k, v in yaml.safe_load(Path(str(file)).read_text()).items() if k in _CONDA_KEYS}
    if alias := os.environ.get("CONDA_CHANNEL_ALIAS"):
        settings["channel_alias"] = alias
    return settings
