"""Stands in for Docker's DNS: one name, whose addresses a test changes."""

import socket
import socketserver
import struct
import threading


class Dns(socketserver.UDPServer):
    def __init__(self, name):
        super().__init__(("127.0.0.1", 0), _Query)
        self.name = b"%c%s\0" % (len(name), name.encode())
        self.hosts = []
        self.port = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Query(socketserver.BaseRequestHandler):
    def handle(self):
        query, sock = self.request
        question = query[12 : query.index(b"\0", 12) + 5]
        hosts = list(self.server.hosts) if question == self.server.name + b"\0\1\0\1" else []
        header = query[:2] + struct.pack(">5H", 0x8180, 1, len(hosts), 0, 0)
        record = struct.pack(">3HIH", 0xC00C, 1, 1, 600, 4)
        answers = b"".join(record + socket.inet_aton(host) for host in hosts)
        sock.sendto(header + question + answers, self.client_address)
