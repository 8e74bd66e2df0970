# Sourced by the scripts that need Debian's packages.
# shellcheck shell=bash

# Installs those of the named packages that are missing.
install_packages() {
  local package missing=() as_root=()
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian, so install these yourself if a step misses them: $*" >&2
    return
  fi
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *'ok installed'* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends "${missing[@]}" >&2
}

# unpack_packages FOLDER SUITES PACKAGE... [-- PACKAGE...] unpacks packages of other releases of Debian,
# those before the `--` with all that they need. It ends by writing FOLDER/run, which runs a program with them.
unpack_packages() {
  local folder=$1 suite package whole=() apt=$1/apt libraries=$1/usr/lib/x86_64-linux-gnu
  rm -rf "$folder"
  mkdir -p "$apt"/{lists,archives}/partial
  for suite in $2; do
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
      "http://deb.debian.org/debian $suite main"
  done >"$apt/sources.list"
  shift 2
  while (($#)) && [[ $1 != -- ]]; do whole+=("$1") && shift; done
  local private=(-qq -o "Dir::Etc::sourcelist=$apt/sources.list" -o Dir::Etc::sourceparts=-
    -o "Dir::State::lists=$apt/lists" -o Dir::State::status=/dev/null -o "Dir::Cache=$apt"
    -o Acquire::Languages=none -o "APT::Sandbox::User=$(id -un)")
  apt-get "${private[@]}" update
  # A package of experimental gets its dependencies from there only if that is the target.
  apt-get "${private[@]}" install --download-only --no-install-recommends "${whole[@]}" \
    --target-release "$suite"
  (($# < 2)) || (cd "$apt/archives" && apt-get "${private[@]}" download "${@:2}")
  for package in "$apt"/archives/*.deb; do
    dpkg-deb --extract "$package" "$folder"
  done
  rm -rf "$apt"
  printf '#!/bin/sh\nexec "%s" --library-path "%s" "$@"\n' \
    "$libraries/ld-linux-x86-64.so.2" "$libraries" >"$folder/run"
  chmod +x "$folder/run"
}
