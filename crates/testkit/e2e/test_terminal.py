"""`hilt chat` in a real terminal, and the completion script in a real shell."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import termios

from conftest import BINARY, TINY, serving

UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x03", "\x04"
# The line editor turns bracketed paste on when it is ready for keys.
READY = "\x1b[?2004h"


class Terminal:
    def __init__(self, *args):
        self.pid, self.fd = pty.fork()
        if self.pid == 0:
            os.execve(BINARY, ["hilt", "chat", *map(str, args)], {**os.environ, "TERM": "xterm"})
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("4H", 24, 200, 0, 0))
        self.unread = b""
        self.until(READY)

    def until(self, text):
        """Gives what is shown before `text`."""
        while text.encode() not in self.unread:
            assert select.select([self.fd], [], [], 60)[0], self.unread
            self.unread += os.read(self.fd, 4096)
        shown, _, self.unread = self.unread.partition(text.encode())
        return shown.decode(errors="replace")

    def type(self, keys, until=READY):
        os.write(self.fd, keys.encode())
        return self.until(until)

    def leave(self):
        os.write(self.fd, CTRL_D.encode())
        assert os.waitpid(self.pid, 0)[1] == 0
        os.close(self.fd)


def test_lines_are_edited_and_recalled():
    terminal = Terminal(TINY / "llama3", "--max-tokens", 4)
    assert "/retry" in terminal.type(f"/hep{LEFT}l\r")
    assert "/retry" in terminal.type(f"{UP}\r")
    # A paste of two lines is one message, and is not sent before Enter.
    assert terminal.type("\x1b[200~one\rtwo\x1b[201~\r").count("4 tokens") == 1
    terminal.leave()


def test_a_reply_streams_and_ctrl_c_stops_only_that(url):
    terminal = Terminal("--url", url, "--temperature", 0)
    terminal.type("Write a long story that begins with 'Once'.\r", until="upon")
    assert "(stopped)" in terminal.type(CTRL_C)
    assert "Paris" in terminal.type("/clear\r") + terminal.type("What is the capital of France?\r")
    terminal.leave()


def test_a_model_cannot_send_escape_sequences_to_the_terminal():
    with serving(replies=["plain\x1b]0;title\x07 text"]) as url:
        terminal = Terminal("--url", url)
        assert "plain]0;title text" in terminal.type("Hi\r")
        terminal.leave()


def test_bash_completes_commands_and_flags():
    def complete(*words):
        script = f'source <("$0" completions bash); COMP_WORDS=("$@"); COMP_CWORD={len(words) - 1}'
        script += f'; _hilt hilt {words[-1]} {words[-2]}; echo "${{COMPREPLY[@]}}"'
        return subprocess.run(["bash", "-c", script, BINARY, *words], capture_output=True, text=True).stdout.split()

    assert complete("hilt", "ins") == ["inspect"]
    assert complete("hilt", "serve", "--ssl-k") == ["--ssl-keyfile"]
