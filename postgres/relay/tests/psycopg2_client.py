"""Streams one message of WAL with psycopg2, acknowledges it, and prints what it saw."""

import sys

import psycopg2
import psycopg2.extras

connection = psycopg2.connect(sys.argv[1], connection_factory=psycopg2.extras.PhysicalReplicationConnection)
cursor = connection.cursor()
cursor.execute("IDENTIFY_SYSTEM")
system, timeline, position, database = cursor.fetchone()
print("system", system, "timeline", timeline, type(timeline).__name__, "database", database)
print("version", connection.server_version, "has a process id", connection.get_backend_pid() > 0)

cursor.execute("CREATE_REPLICATION_SLOT python PHYSICAL (RESERVE_WAL)")
cursor.execute("READ_REPLICATION_SLOT python")
print("slot", [type(value).__name__ for value in cursor.fetchone()])

high, low = (int(half, 16) for half in position.split("/"))
end = high << 32 | low
cursor.start_replication(slot_name="python", start_lsn=end - end % (16 << 20), timeline=timeline)
header = b""


def consume(message) -> None:
    global header
    header = header or message.payload[:40]
    received = message.data_start + message.data_size
    if received >= end:
        cursor.send_feedback(write_lsn=received, flush_lsn=received, reply=True, force=True)
        raise psycopg2.extras.StopReplication


try:
    cursor.consume_stream(consume)
except psycopg2.extras.StopReplication:
    print("first page", header.hex())
