"""What every other part uses: errors, devices, files and language codes."""
