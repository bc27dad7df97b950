"""Fast forms of plain operations. All that is particular to the CPU is here."""
