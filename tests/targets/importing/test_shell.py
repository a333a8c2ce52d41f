import subprocess

import pytest

from planner.targets.importing.shell.follow import read_script
from planner.targets.importing.shell.unknown import readable, unknowns

SCRIPTS = [
    'A="x  y"; run $A "$A" \'$A\' a"b"$A\\ c "" --k=$A/z ${A}b "\\"$A\\" \\$A"',
    'A=1; B=2\nC="--a $A \\\n\t$B \\\n  ${A}\n  --c"\nrun $C',
    "run --a\\\nb --c \\\n  --d \\\n\nA=1",
    "run a \\\n  b \\\n# comment \\\nA=2",
    "run a \\\n  \nA=2\nrun $A",
    "run a \\\n  `# why` \\\n  b",
    'L=(a "b c" # no\n d); L+=(e); E=(); run "${L[@]}" ${L[@]} "${L[*]}" ${#L[@]} ${L[1]} $L "${E[@]}"',
    'E=; run ${U:-a b} "${E:-x}" "${E-y}" ${U:=3} $U ${U:+on} ${E:+off} ${V:-${U}} ${W:-"q"}',
    'N=7; run $((N / 2 + 2 ** 3)) $(( ${N} * (N - 1) % 4 )) $[N+1] `expr $N \\* 2` $(echo "$N*3" | bc)',
    "N=1; let N=N+1; ((N *= 3)); ((N++)); if (( N > 6 && N < 8 )); then run $N; fi",
    'A=b; if [ $A = a -o $A = b -a -n "$A" ]; then run 1; fi; if [[ $A == c* || ! -z $A ]]; then run 2; fi',
    "A=b; if [ $A = a ]; then run 1; elif [ $A = c ]; then run 2; else run 3; fi; [ $A != b ] && run 4 || run 5",
    'A=ab; case $A in x|y) run 1;; "a*") run 2;; a*) run 3;; *) run 4;; esac',
    'A=ab; [[ $A == "a*" ]] && run 1; [[ $A = a* ]] && run 2; [[ "$A" == "ab" ]] && run 3',
    "for n in 1 2 3 4; do [ $n = 2 ] && continue; [ $n = 4 ] && break; run $n; done",
    'A=1; f() { local A=$1; B=$2; run $A; return; run no; }; f 5 6; run $A $B "$1"',
    'while [ $# -gt 0 ]; do case "$1" in --tp) T=$2; shift 2;; *) R="$R $1"; shift;; esac; done; run $T',
    'A=1; (A=2); A=3 true; run $A "$@" ${2} "${@:2}"; X=Ab; run ${X,,}',
    "C='run --a \"b c\"'; eval $C; export D='run 2'; bash -c '$D'",
    "A=1\ncat >/dev/null <<END\nA=2\nEND\nrun $A 2>/dev/null --late",
    'A="1 2"; export -f run\nbash <<END\nB=3\nrun $A \\\n "${A}" \\$B\nEND',
    "> emptied\nrun 1",
    "run --freq [0]*3+[1]*58 '([0]*1)' \"Et*3|(tt|)*2\" \\(a\\)",
    "true=1; F=true; if $F; then run 1; fi; if ! $F; then run 2; fi",
    "A=1 B=2; export C=$A D=$B; declare -a L=(x y); run $C $D ${L[@]}; unset A; run a$A",
]


@pytest.mark.parametrize("text", SCRIPTS)
def test_the_commands_are_those_that_bash_runs(text, tmp_path):
    arguments = ["--tp", "4", "x"]
    recorder = "run() { printf '%s\\1' \"$@\"; echo; }; bc() { read -r sum; echo $((sum)); }; export -f run\n"
    ran = subprocess.run(
        ["bash", "-c", recorder + text, "job", *arguments], capture_output=True, text=True, cwd=tmp_path, check=False
    )
    expected = [line.split("\1")[:-1] for line in ran.stdout.splitlines()]
    commands = [each.words for each in read_script(text, arguments=arguments).commands if "run" in each.words]
    assert [words[words.index("run") + 1 :] for words in commands] == expected != []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("A=$(nproc); run $A", "$A"),
        ("A=1; [ -d x ] && A=2; run $A", "$A"),
        ("A=1; if [ $1 = x ]; then A=2; fi; run $((A * 2))", "$1"),
        ("A=1; if [ $1 = x ]; then A=2; exit 1; fi; run $A", "1"),
        ("A=1; for n in $(ls); do A=2; done; run $A", "$A"),
        ("A=1; read -r A; run $A", "$A"),
        ("A=ab; run ${A/a/c}", "$(…)"),
        ("A=<your path>/x; run $A", "$A/x"),
        ('if [ -z "$A" ]; then A=3; fi; run $A', "3"),
    ],
)
def test_what_only_running_would_tell_stays_unknown(text, words):
    assert readable(" ".join(read_script(text).commands[-1].words[1:])) == words


def test_a_branch_keeps_the_flags_that_it_does_not_touch():
    words = read_script('F="--a 1"; [ $1 = x ] && F="$F --b 2"; run $F').commands[-1].words
    assert words[1:3] == ["--a", "1"]
    assert [(each.name, each.flags) for each in unknowns(words[3])] == [("$1", ("--b",))]
