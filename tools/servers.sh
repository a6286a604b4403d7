#!/usr/bin/env bash
# tools/servers.sh [minio] [azurite]: installs the object stores that the tests start, under build/.
set -euo pipefail
cd "$(dirname "$0")/.."

for server in "$@"; do
    case $server in
    minio)
        [[ -x build/minio/bin/minio ]] || command -v minio >/dev/null ||
            micromamba create --quiet --yes --prefix "$PWD/build/minio" -c conda-forge minio-server
        ;;
    azurite)
        [[ -x build/azurite/node_modules/.bin/azurite-blob ]] ||
            npm install --silent --prefix build/azurite azurite@3
        ;;
    *)
        echo "There is no server $server. Choose from minio and azurite." >&2
        exit 2
        ;;
    esac
done
