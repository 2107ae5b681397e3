"""All that rests on how Prefect works inside. Check this folder before allowing another minor version."""
