-- Replaces what is applied over the flags.
--
-- Input:  applied    the Applied of proxy/config/applied.py; it has a `file` if it is from one
--         caller     text for people
--         version    optional: the one that it must replace
--         is_forced  whether a file counts that has been applied before
--         is_starting  whether the file is the one that the caller started with
--         is_repeat  whether that has been 'superseded' before
-- Result: the version in force; 'outdated'; or for such a file that a later one replaced,
--         'superseded' while a replica may have the later one and else 'reverted'
local config, recovery, util = require('fleet/config'), require('fleet/recovery'), require('util')

local function is_in_use(tx, file)
  for id, its_file in pairs(util.read_hash(tx:key('files'))) do
    if its_file == file and redis.call('EXISTS', tx:key('replica', id)) == 1 then
      return true
    end
  end
end

return require('transaction').run(function(tx, input)
  local new, stored = input.applied, util.read_hash(tx:key('config'))
  local version, is_file, earlier = tonumber(stored.version) or 0, new.file ~= '', stored.earlier_files or ''
  if is_file then
    redis.call('HSET', tx:key('files'), tx.replica, new.file)
  end
  if input.version and input.version ~= version then
    return 'outdated'
  elseif is_file and new.file == stored.file and (new.config == stored.config or not input.is_forced) then
    return version
  elseif input.is_starting and not input.is_forced and string.find(earlier, new.file, 1, true) then
    return (is_in_use(tx, stored.file) or (input.is_repeat and recovery.is_under_way(tx))) and 'superseded' or 'reverted'
  end
  new.earlier_files = is_file and string.sub((stored.file or '') .. ' ' .. earlier, 1, 20 * 65) or earlier
  new.version, new.file = math.max(tx:next_version(), version + 1), is_file and new.file or stored.file or ''
  config.apply(tx, new, 'by ' .. input.caller)
  return new.version
end)
