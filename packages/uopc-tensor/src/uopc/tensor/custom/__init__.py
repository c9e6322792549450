"""Operations and gradients that users define."""
