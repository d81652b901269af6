"""The parts of ``apex.contrib`` that training scripts use."""
