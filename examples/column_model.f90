! A column model. It reads temperatures, steps them with the exported scheme, and writes them.
program column_model
  use, intrinsic :: iso_fortran_env, only: real64
  use radiation, only: radiation_run, radiation_self_test
  implicit none
  integer, parameter :: columns = 100, levels = 20, steps = 480
  integer, parameter :: pcols = 16  ! columns in a chunk, as in CAM
  real(real64), parameter :: dt = 1800
  real(real64) :: t(columns, levels), sunlight(columns), heating(pcols, levels)
  logical :: outside(pcols)
  character(len=200) :: errmsg
  integer :: errflg, file, step, first, last, ncol, strays

  call radiation_self_test(errmsg, errflg)
  call stop_on_error()
  open (newunit=file, file="start.bin", access="stream", status="old")
  read (file) t, sunlight
  close (file)

  strays = 0
  do step = 1, steps
    do first = 1, columns, pcols
      last = min(first + pcols - 1, columns)
      ncol = last - first + 1
      call radiation_run(t(first:last, :), sunlight(first:last), heating(:ncol, :), errmsg, errflg, &
                         outside=outside(:ncol))
      call stop_on_error()
      ! A real host would give these columns to its own physics.
      strays = strays + count(outside(:ncol))
      ! The brackets keep the compiler from fusing the product with the sum, as rollout does not.
      t(first:last, :) = t(first:last, :) + (dt * heating(:ncol, :))
    end do
  end do

  print "(i0, a, i0, a)", strays, " of ", columns * steps, " calls on a column left the training range."
  open (newunit=file, file="end.bin", access="stream", status="replace")
  write (file) t
  close (file)

contains

  subroutine stop_on_error()
    if (errflg == 0) return
    print "(a)", trim(errmsg)
    error stop
  end subroutine stop_on_error

end program column_model
