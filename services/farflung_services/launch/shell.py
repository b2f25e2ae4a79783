"""A fleet file's text, as bash on a job's machine is to read it."""

import re
import shlex
import subprocess
from collections.abc import Mapping
from string import Template

_BASH = ("bash", "--norc")
_CHECKS = """
fail() { echo "the command's $1"; exit 1; }
type -P -- "$1" >/dev/null || fail "program, '$1', is not on the job's PATH or not executable"
for word in "${@:2}"; do
    [[ $word != *.py || -e $word ]] || fail "script, '$word', is not in $PWD"
    [[ $word == -* ]] || break
done
[[ ${1##*/} != python* ]] || for package in torch farflung; do
    "$1" -c "import importlib.util as u; exit(not u.find_spec('$package'))" || fail "Python, '$1', lacks $package"
done"""
_HOME = re.compile(r"~[\w.-]*(/|$)")


def check_command(text: str) -> None:
    """bash is the judge. The words of a `for` allow all that those of one command do, and no operator."""
    if "\N{NO-BREAK SPACE}" in text:
        raise ValueError("it holds a no-break space, at which bash does not split words; type a plain one")
    parsed = subprocess.run([*_BASH, "-n"], input=f"for _ in {text}\ndo :; done".encode(), capture_output=True)
    if parsed.returncode or not text or re.match(r"\w+=", text):
        raise ValueError(
            "it must be one program with its arguments: close each quote, end each line but the last with \\, and for "
            'the likes of &&, | and > use `setup`, `workdir` and `env`, or write ["sh", "-c", "..."]'
        )


def run_command(text: str) -> list[str]:
    """A variable that is not set is an error, since $SCRATCH/out would otherwise be /out."""
    return [*_BASH, "-c", f"set -u; exec {text}"]


def examine_command(text: str) -> list[str]:
    """A command that fails, and says why, if `run_command` would lack a variable, the program or its script."""
    ranks = ": ${RANK=0} ${LOCAL_RANK=0} ${WORLD_SIZE=1} ${LOCAL_WORLD_SIZE=1} ${MASTER_ADDR=} ${MASTER_PORT=}"
    return [*_BASH, "-c", f"exec 2>&1; {ranks}; set -u; set -- {text}{_CHECKS}"]


def check_variables(text: str) -> str:
    if not Template(text).is_valid():
        raise ValueError("a '$' must start $NAME or ${NAME}; write $$ for the character itself")
    return text


def expanding_word(text: str) -> str:
    """Quoted, except for $NAME, ${NAME} and a ~ at the start of a path. A variable that is not set is an error."""
    paths = []
    for path in text.split(":"):
        home = _HOME.match(path)
        prefix = home[0] if home else ""
        rest = path.removeprefix(prefix)
        template = Template(shlex.quote(rest) if rest else "")
        outside_quotes = {name: f"'\"${{{name}?}}\"'" for name in template.get_identifiers()}
        paths.append(prefix + template.substitute(outside_quotes))
    return ":".join(paths)


def expands(text: str) -> bool:
    return "$" in text or "~" in text


def exports(variables: Mapping[str, str], expand: bool = False) -> str:
    quote = expanding_word if expand else shlex.quote
    return "".join(f"export {name}={quote(value)}\n" for name, value in variables.items())


def put_on_path(python: str) -> str:
    """So that `python` and `torchrun` in a command are those of the job's Python."""
    folder = python.rpartition("/")[0]
    return f'export PATH={expanding_word(folder)}:"$PATH"\n' if folder else ""
